#pragma once

#include <deque>
#include <vector>

#include "engine/sequence.h"
#include "memory/page_pool.h"
#include "model/pass.h"

namespace fulmen {

/// A sequence's share of a pass.
struct Piece {
  Sequence* sequence;
  int64_t first_position;
  int64_t rows;
};

/// Decides which tokens run next. Requests start in order, each once the pool has pages for all that it can need,
/// so none ever runs out midway.
class Scheduler {
 public:
  Scheduler(int64_t pages, int64_t page_size, int64_t chunk_rows)
      : pool_(pages), page_size_(page_size), chunk_rows_(chunk_rows) {}

  void add(Sequence& sequence) { waiting_.push_back(&sequence); }
  /// Frees its pages. It may be waiting, running or already removed.
  void remove(Sequence& sequence);

  /// One token of every decoding request, and up to a chunk of prompt tokens. Empty when there is nothing to do.
  std::vector<Piece> next_pieces();
  [[nodiscard]] Batch make_batch(const std::vector<Piece>& pieces) const;
  [[nodiscard]] const PagePool& pool() const { return pool_; }

 private:
  PagePool pool_;
  int64_t page_size_;
  int64_t chunk_rows_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;
};

}  // namespace fulmen
