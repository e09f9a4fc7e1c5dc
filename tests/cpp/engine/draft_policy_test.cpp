// The policy in a simulated world, where the best fixed draft length is known.

#include "engine/draft_policy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace fulmen::test {
namespace {

struct World {
  int64_t requests;
  double acceptance;
  double row_cost;  ///< of one more row for each request, in plain steps
  double drafter_cost;

  [[nodiscard]] double best_speedup() const {
    double best = 1;
    double tokens = 1;
    for (int length = 1; length <= 7; ++length) {
      tokens += std::pow(acceptance, length);
      best = std::max(best, tokens / (1 + length * (row_cost + drafter_cost)));
    }
    return best;
  }
};

/// Every guess claims to be nearly certain, and times vary by a tenth.
double speedup(DraftPolicy& policy, const World& world, int steps) {
  std::mt19937 random(1);
  const auto uniform = [&] { return static_cast<double>(random()) * 0x1p-32; };
  const auto noisy = [&](double seconds) { return seconds * (0.9 + 0.2 * uniform()); };
  const DraftPolicy::Batch batch = {world.requests, 1000 * world.requests};
  const auto requests = static_cast<double>(world.requests);
  double tokens = 0;
  double seconds = 0;
  for (int step = 0; step < steps; ++step) {
    int64_t guesses = 0;
    int64_t length = 0;
    for (double chance = 1; length < std::min<int64_t>(policy.most_tokens(batch), 7) &&
                            policy.worth_drafting(chance * requests, world.requests);
         ++length) {
      ++guesses;
      chance *= policy.odds(14);
      if (!policy.worth_verifying(chance)) break;
    }
    const double drafting = noisy(static_cast<double>(guesses) * world.drafter_cost);
    policy.observe_drafting(guesses, drafting);
    int64_t accepted = 0;
    for (int64_t request = 0; request < world.requests; ++request) {
      bool is_right = true;
      for (int64_t i = 0; is_right && i < guesses; ++i) {
        policy.observe_guess(14, is_right = uniform() < world.acceptance);
        accepted += is_right && i < length ? 1 : 0;
      }
    }
    const double verifying = noisy(1 + static_cast<double>(length) * world.row_cost);
    policy.observe_step(batch, length * world.requests, accepted, verifying);
    tokens += 1 + static_cast<double>(accepted) / requests;
    seconds += drafting + verifying;
  }
  return tokens / seconds;
}

TEST(DraftPolicy, NeverLosesATwentiethAndWinsMostOfWhatThereIs) {
  for (const int64_t requests : {1, 16}) {
    for (const double acceptance : {0.0, 0.2, 0.5, 0.8, 0.98}) {
      for (const double row_cost : {0.02, 0.15, 0.5, 1.0}) {
        for (const double drafter_cost : {0.001, 0.1, 0.4, 1.0}) {
          const World world = {requests, acceptance, row_cost, drafter_cost};
          SCOPED_TRACE(
              concat(requests, " requests, ", acceptance, " accepted, costs ", row_cost, " and ", drafter_cost));
          DraftPolicy policy(true);
          const double achieved = speedup(policy, world, 400);
          EXPECT_GT(achieved, 0.95);
          EXPECT_GT(achieved, 0.8 * world.best_speedup());
        }
      }
    }
  }
}

TEST(DraftPolicy, RecoversFromASpellInWhichNothingPaid) {
  DraftPolicy policy(true);
  speedup(policy, {1, 0, 0.9, 0.5}, 400);
  const World good = {1, 0.9, 0.05, 0.05};
  EXPECT_GT(speedup(policy, good, 1000), 0.7 * good.best_speedup());
}

}  // namespace
}  // namespace fulmen::test
