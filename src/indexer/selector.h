#pragma once

#include <span>

#include "base/arena.h"
#include "fulmen/function_ref.h"
#include "fulmen/select.h"
#include "kernels/select_ops.h"

namespace fulmen {

/// Writes the defined scores of some positions, in the units of their brackets.
using ExactScores = FunctionRef<void(std::span<const int32_t> positions, double* scores)>;

/// Room for `capacity` candidates and the vectors that run past them.
Candidates take_candidates(Arena& arena, int64_t capacity);

/// The candidates that are too close to call. One thread's selectors share it.
struct Band {
  struct Entry {
    double score;
    int64_t index;
  };

  Band(Arena& arena, int64_t k);

  int32_t* positions;
  double* scores;
  Entry* entries;
};

/// Finds the k best of a stream of bracketed scores in O(k) memory and linear time.
/// Positions must arrive in ascending order: a tie with the threshold then always loses.
class Selector {
 public:
  Selector(Arena& arena, const SelectOps& ops, int64_t k, const Band& band);

  /// Offers up to kPanelKeys positions. The arrays must be readable up to that many.
  void offer(const float* low, const float* high, const int32_t* position, int count, ExactScores exact) {
    ops_->admit(list_, low, high, position, count, threshold_);
    if (list_.size >= limit(k_)) make_room(exact);
  }

  /// Leaves exactly the best k, or all there are, and no NaN.
  void resolve(ExactScores exact);

  [[nodiscard]] const Candidates& best() const { return list_; }
  [[nodiscard]] const SelectStats& stats() const { return stats_; }

  /// The size at which the list is pruned.
  static constexpr int64_t limit(int64_t k) { return 2 * k + 512; }

 private:
  void make_room(ExactScores exact);
  void settle_band(int64_t band_size, ExactScores exact);

  const SelectOps* ops_;
  int64_t k_;
  Band band_;
  Candidates list_;
  float threshold_;  ///< k earlier scores reach it; NaN while none is known
  SelectStats stats_;
};

}  // namespace fulmen
