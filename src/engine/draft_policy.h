#pragma once

#include <array>

#include "base/sizes.h"

namespace fulmen {

/// Decides how far drafting pays, from the times of steps and the fate of earlier guesses. Costs are counted in plain
/// steps of the present batch. It also keeps an account of the time that speculation has lost, and stops it while that
/// is more than kTolerance of all.
class DraftPolicy {
 public:
  static constexpr int32_t kClasses = 16;
  static constexpr double kTolerance = 0.02;

  struct Batch {
    int64_t requests = 0;
    int64_t tokens = 0;  ///< in all their contexts
  };

  /// If it is not `adaptive`, everything is worth doing.
  explicit DraftPolicy(bool adaptive);

  void observe_guess(int32_t confidence, bool was_right);
  /// Of a pass in which every request decoded.
  void observe_step(Batch batch, int64_t draft_rows, int64_t accepted, double seconds);
  /// Of that many passes of the drafter, each of them for a token of every draft.
  void observe_drafting(int64_t passes, double seconds);

  /// The longest draft that can be risked; 0 if the next step should be a plain one. It comes before the questions
  /// below.
  [[nodiscard]] int64_t most_tokens(Batch batch) const;
  /// That a guess is right, if those before it are.
  [[nodiscard]] double odds(int32_t confidence) const { return odds_[confidence].share(); }
  /// `chance` is that of the guess and all before it.
  [[nodiscard]] bool worth_verifying(double chance) const;
  /// Whether to guess one more token for that many drafts, whose chances so far add up to `chances`.
  [[nodiscard]] bool worth_drafting(double chances, int64_t drafts) const;
  /// About the most time that drafts can save a request with so many tokens to come.
  [[nodiscard]] double most_gain(int64_t tokens) const;

 private:
  struct Tally {
    double right = 0;
    double all = 0;

    void add(double count, double of, double memory);
    [[nodiscard]] double share() const { return right / all; }
  };

  /// For batches of about one size.
  struct Costs {
    double row = 0.1;  ///< of one more row for each request
    double drafter = 0.1;
    double speedup = 1;
    double samples = 0;
  };

  [[nodiscard]] bool resembles_plain_step(Batch batch) const;
  [[nodiscard]] std::size_t size_class() const;

  bool adaptive_;
  std::array<Tally, kClasses> odds_;
  Tally usual_odds_ = {1.4, 2};
  std::array<Costs, 18> costs_;
  Batch plain_batch_;
  double plain_seconds_ = 0;
  int64_t steps_since_plain_ = 0;
  double drafting_cost_ = 0;  ///< since the last step
  double balance_ = 1.5;
};

}  // namespace fulmen
