#include "engine/scheduler.h"

#include <algorithm>

namespace fulmen {

void Scheduler::remove(Sequence& sequence) {
  std::erase(waiting_, &sequence);
  std::erase(running_, &sequence);
  pool_.give_back(sequence.pages);
}

std::vector<Piece> Scheduler::next_pieces() {
  while (!waiting_.empty()) {
    Sequence& next = *waiting_.front();
    const int64_t pages = ceil_div(next.most_rows(), page_size_);
    if (pages > pool_.available()) break;
    next.pages = pool_.take(pages);
    running_.push_back(&next);
    waiting_.pop_front();
  }
  std::vector<Piece> pieces;
  int64_t budget = chunk_rows_;
  for (Sequence* sequence : running_) {
    int64_t rows = sequence->pending_rows();
    if (sequence->output.output_ids.empty()) {
      rows = std::min(rows, budget);
      budget -= rows;
    }
    if (rows > 0) pieces.push_back({sequence, sequence->output.computed_tokens, rows});
  }
  return pieces;
}

Batch Scheduler::make_batch(const std::vector<Piece>& pieces) const {
  Batch batch;
  for (const Piece& piece : pieces) {
    batch.table_width = std::max(batch.table_width, ceil_div(piece.first_position + piece.rows, page_size_));
  }
  batch.pages.assign(pieces.size() * batch.table_width, -1);
  for (const auto& [sequence, first, rows] : pieces) {
    std::copy_n(sequence->pages.begin(), ceil_div(first + rows, page_size_),
                &batch.pages[batch.requests * batch.table_width]);
    for (int64_t position = first; position < first + rows; ++position) {
      batch.tokens.push_back(sequence->token(position));
      batch.lengths.push_back(static_cast<int32_t>(position + 1));
      batch.slots.push_back(sequence->pages[position / page_size_] * page_size_ + position % page_size_);
      batch.row_request.push_back(static_cast<int32_t>(batch.requests));
    }
    ++batch.requests;
  }
  return batch;
}

}  // namespace fulmen
