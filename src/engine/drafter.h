#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "engine/draft_policy.h"
#include "engine/scheduler.h"
#include "engine/stage.h"

namespace fulmen {

inline double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// A pass whose rows have gone to their requests.
struct FinishedPass {
  std::span<const ScheduledChunk> chunks;
  const Batch& batch;
  std::span<const int64_t> taken_rows;  ///< of each chunk. Where there are none, its request may no longer exist
  double seconds;
};

/// A decoding request that has room for a draft.
struct DraftWish {
  Sequence* sequence;
  int64_t tokens;
  double chance = 1;  ///< that all its guesses so far are right
};

/// Guesses the next tokens. However badly it does that, only speed is lost.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// For a draft layer, before its `draft`: what Stage::states gave.
  virtual void keep_states(std::span<const float> /*states*/) {}
  [[nodiscard]] virtual int64_t state_bytes() const { return 0; }
  /// Comes after every pass, and adds to the empty drafts of the wishes' requests.
  virtual void draft(const FinishedPass& pass, std::vector<DraftWish> wishes, DraftPolicy& policy,
                     const std::function<void()>& poll) = 0;
};

/// Adds a guess to the request's draft. Returns whether that may grow further.
bool add_guess(DraftWish& wish, Guess guess, const DraftPolicy& policy);

/// Looks the latest tokens up among the earlier ones.
std::unique_ptr<Drafter> make_ngram_drafter(const Speculation& speculation);
// The stage must outlive these.
std::unique_ptr<Drafter> make_layer_drafter(const Setup& setup, Stage& stage);
std::unique_ptr<Drafter> make_small_model_drafter(const Setup& setup, Stage& stage);

/// After a pass: teaches the policy what became of its drafts, and makes the next.
void speculate(const FinishedPass& pass, int64_t most_tokens, Drafter& drafter, DraftPolicy& policy,
               Scheduler& scheduler, const std::function<void()>& poll);

}  // namespace fulmen
