#include "engine/draft_policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace fulmen {
namespace {

/// A plain step is the yardstick, so one is timed this often, and whenever the batch has changed by an eighth.
constexpr int64_t kMostStepsWithoutPlain = 48;
constexpr double kMostBalance = 4;
/// While nothing is tried, estimates grow this much more hopeful in each step, so that one bad spell does not last.
constexpr double kHope = 0.01;

void approach(double& estimate, double sample, double rate) { estimate += rate * (sample - estimate); }

bool is_near(int64_t a, int64_t b, int64_t slack) { return std::abs(a - b) <= std::max(a, b) / 8 + slack; }

}  // namespace

void DraftPolicy::Tally::add(double count, double of, double memory) {
  right = memory * right + count;
  all = memory * all + of;
}

DraftPolicy::DraftPolicy(bool adaptive) : adaptive_(adaptive) {
  for (int32_t confidence = 0; confidence < kClasses; ++confidence)
    odds_[confidence] = {3 * (confidence + 0.5) / kClasses, 3};
}

void DraftPolicy::observe_guess(int32_t confidence, bool was_right) {
  odds_[confidence].add(was_right ? 1 : 0, 1, 0.97);
  usual_odds_.add(was_right ? 1 : 0, 1, 0.97);
}

bool DraftPolicy::resembles_plain_step(Batch batch) const {
  return plain_seconds_ > 0 && is_near(batch.requests, plain_batch_.requests, 0) &&
         is_near(batch.tokens, plain_batch_.tokens, 128 * batch.requests);
}

std::size_t DraftPolicy::size_class() const {
  return std::min<std::size_t>(std::bit_width(static_cast<uint64_t>(plain_batch_.requests)), costs_.size() - 1);
}

void DraftPolicy::observe_step(Batch batch, int64_t draft_rows, int64_t accepted, double seconds) {
  const double drafting = std::exchange(drafting_cost_, 0);
  const auto requests = static_cast<double>(batch.requests);
  double cost = 1;
  if (draft_rows == 0) {
    approach(plain_seconds_, seconds, resembles_plain_step(batch) ? 0.3 : 1);
    plain_batch_ = batch;
    steps_since_plain_ = 0;
    costs_[size_class()].row *= 1 - kHope;
  } else {
    ++steps_since_plain_;
    if (!resembles_plain_step(batch)) return;
    const double rows = static_cast<double>(draft_rows) / requests;
    cost = std::clamp(seconds / plain_seconds_, 1.0, 1.5 * (1 + rows));  // beyond that, something else took the time
    Costs& costs = costs_[size_class()];
    // The fewer rows there were, the more of their cost is noise.
    approach(costs.row, (cost - 1) / rows, std::min(rows, 2.0) * std::max(0.1, 0.5 / ++costs.samples));
  }
  Costs& costs = costs_[size_class()];
  if (drafting == 0) {
    costs.drafter *= 1 - kHope;
    usual_odds_.add(kHope * usual_odds_.all, kHope * usual_odds_.all, 1 - kHope);
  }
  const double tokens = 1 + static_cast<double>(accepted) / requests;
  approach(costs.speedup, tokens / (cost + drafting), 0.05);
  balance_ = std::min(balance_ + tokens * (1 + kTolerance) - cost - drafting, kMostBalance);
}

void DraftPolicy::observe_drafting(int64_t passes, double seconds) {
  if (plain_seconds_ == 0 || passes == 0) return;
  drafting_cost_ = seconds / plain_seconds_;
  Costs& costs = costs_[size_class()];
  approach(costs.drafter, drafting_cost_ / static_cast<double>(passes), std::max(0.25, 1 / (1 + costs.samples)));
}

int64_t DraftPolicy::most_tokens(Batch batch) const {
  if (!adaptive_) return kMaxIndex;
  if (!resembles_plain_step(batch) || steps_since_plain_ >= kMostStepsWithoutPlain || balance_ <= 0) return 0;
  const Costs& costs = costs_[size_class()];
  return 1 + static_cast<int64_t>(std::min(2 * costs.samples, balance_ / (costs.row + costs.drafter)));
}

// Time is worth what it would yield otherwise: the speedup so far, in tokens for each request.

bool DraftPolicy::worth_verifying(double chance) const {
  const Costs& costs = costs_[size_class()];
  return !adaptive_ || chance > std::max(costs.speedup, 1.0) * std::max(costs.row, 0.03);
}

bool DraftPolicy::worth_drafting(double chances, int64_t drafts) const {
  const Costs& costs = costs_[size_class()];
  const double cost =
      costs.drafter * static_cast<double>(plain_batch_.requests) + costs.row * static_cast<double>(drafts);
  return !adaptive_ || chances * usual_odds_.share() > std::max(costs.speedup, 1.0) * cost;
}

double DraftPolicy::most_gain(int64_t tokens) const {
  if (!adaptive_) return HUGE_VAL;
  return plain_seconds_ / static_cast<double>(plain_batch_.requests) * static_cast<double>(tokens) *
         usual_odds_.share() / 2;
}

}  // namespace fulmen
