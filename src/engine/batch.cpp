#include "engine/batch.h"

#include <algorithm>

namespace fulmen {
namespace {

ChoiceUse choice_use(const ScheduledChunk& chunk) {
  ChoiceUse use = {.captured = chunk.sequence->capture ? 1 : 0};
  if (const std::optional<Replay>& replay = chunk.sequence->replay; replay) {
    const auto rows =
        static_cast<int32_t>(std::clamp<int64_t>(replay->end_row() - chunk.first_position, 0, chunk.rows));
    if (replay->has_selections()) use.replayed_selections = rows;
    if (replay->has_experts()) use.replayed_experts = rows;
  }
  return use;
}

}  // namespace

std::optional<int64_t> longest_prefill_keys(std::span<const ScheduledChunk> chunks, const IndexerSpec& indexer) {
  std::optional<int64_t> keys;
  for (const ScheduledChunk& chunk : chunks) {
    if (chunk.sequence->is_decoding()) continue;
    keys = std::max(keys.value_or(0), (chunk.first_position + chunk.rows) / indexer.compression);
  }
  return keys;
}

ScheduledBatch make_work(std::span<const ScheduledChunk> chunks, int64_t page_size, int64_t indexer_chunk_size) {
  ScheduledBatch work = {.indexer_chunk_size = indexer_chunk_size};
  Batch& batch = work.batch;
  for (const ScheduledChunk& chunk : chunks) {
    batch.table_width = std::max(batch.table_width, ceil_div(chunk.first_position + chunk.rows, page_size));
  }
  batch.pages.assign(chunks.size() * batch.table_width, -1);
  for (const ScheduledChunk& chunk : chunks) {
    const Sequence& sequence = *chunk.sequence;
    const CacheAllocation& place = sequence.allocation;
    const std::vector<int32_t>& pages = place.pages;
    const int64_t first = chunk.first_position;
    const int64_t request = std::ssize(batch.requests);
    batch.requests.push_back({{batch.rows(), chunk.rows}, first, place.slot.value_or(0), place.copies});
    std::erase_if(batch.requests.back().copies, [&](const StateCopy& copy) { return copy.length <= first; });
    work.choices.push_back(choice_use(chunk));
    std::copy_n(pages.begin(), ceil_div(first + chunk.rows, page_size), &batch.pages[request * batch.table_width]);
    for (int64_t position = first; position < first + chunk.rows; ++position) {
      if (sequence.needs_logits(position)) batch.logit_rows.push_back(static_cast<int32_t>(batch.rows()));
      batch.tokens.push_back(sequence.token_at(position));
    }
  }
  return work;
}

std::vector<RowRange> indexer_passes(const ScheduledBatch& work, int64_t most_rows) {
  const std::vector<BatchRequest>& requests = work.batch.requests;
  std::vector<RowRange> passes;
  for (std::size_t i = 0; most_rows > 0 && i < requests.size(); ++i) {
    const int64_t first = requests[i].rows.first;
    std::vector<int64_t> counts;
    for (; i < requests.size() && work.choices[i].replayed_selections < requests[i].rows.count; ++i) {
      counts.push_back(requests[i].rows.count);
    }
    for (const RowRange chunk : pack_chunks(counts, most_rows)) passes.push_back({first + chunk.first, chunk.count});
  }
  return passes;
}

}  // namespace fulmen
