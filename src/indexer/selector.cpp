#include "indexer/selector.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats/numbers.h"

namespace fulmen {
namespace {

float round_down(double value) {
  if (std::isinf(value)) return static_cast<float>(value);
  if (value < -FLT_MAX) return -kInfinity;
  const auto nearest = static_cast<float>(std::min<double>(value, FLT_MAX));
  return nearest > value ? std::nextafter(nearest, -kInfinity) : nearest;
}

}  // namespace

Candidates take_candidates(Arena& arena, int64_t capacity) {
  const int64_t room = capacity + kPanelKeys;
  return {arena.take<float>(room), arena.take<float>(room), arena.take<int32_t>(room), 0};
}

Band::Band(Arena& arena, int64_t k)
    : positions(arena.take<int32_t>(Selector::limit(k) + kPanelKeys)),
      scores(arena.take<double>(Selector::limit(k) + kPanelKeys)),
      entries(arena.take<Entry>(Selector::limit(k) + kPanelKeys)) {}

Selector::Selector(Arena& arena, const SelectOps& ops, int64_t k, const Band& band)
    : ops_(&ops), k_(k), band_(band), list_(take_candidates(arena, limit(k) + kPanelKeys)), threshold_(kNan) {}

void Selector::make_room(ExactScores exact) {
  const float threshold = ops_->ranked_value(list_.low, list_.size, k_, k_ / 16);
  // At -inf the k entries may include NaNs, and so prove nothing.
  if (threshold > -kInfinity) {
    ops_->drop_below(list_, threshold);
    threshold_ = std::fmax(threshold_, threshold);
  }
  // Many ties or wide brackets. Settling them frees half the list, so the work stays linear.
  if (list_.size > (k_ + limit(k_)) / 2) resolve(exact);
}

void Selector::resolve(ExactScores exact) {
  if (list_.size > k_) ops_->drop_below(list_, ops_->ranked_value(list_.low, list_.size, k_, 0));
  // At most k brackets reach above the next one's top, so whatever lies wholly above that is in.
  const float runner_up = list_.size > k_ ? ops_->ranked_value(list_.high, list_.size, k_ + 1, 0) : -kInfinity;
  int64_t band_size = 0;
  for (int64_t i = 0; i < list_.size; ++i) {
    if (list_.low[i] > runner_up) continue;
    band_.entries[band_size++] = {list_.low[i], i};
  }
  if (band_size > 0) settle_band(band_size, exact);
  if (list_.size == k_) threshold_ = std::fmax(threshold_, ops_->ranked_value(list_.low, k_, k_, k_));
}

void Selector::settle_band(int64_t band_size, ExactScores exact) {
  Band::Entry* const entries = band_.entries;
  // A bracket that is a single point is the score already.
  const auto is_open = [&](const Band::Entry& entry) { return list_.low[entry.index] != list_.high[entry.index]; };
  std::size_t open = 0;
  for (const Band::Entry& entry : std::span(entries, band_size)) {
    if (is_open(entry)) band_.positions[open++] = list_.position[entry.index];
  }
  if (open > 0) exact({band_.positions, open}, band_.scores);
  stats_.rescored += static_cast<int64_t>(open);

  int64_t numbers = 0;
  const double* next_score = band_.scores;
  for (Band::Entry entry : std::span(entries, band_size)) {
    if (is_open(entry)) entry.score = *next_score++;
    list_.high[entry.index] = kNan;  // drop_below removes it, unless it wins below
    if (!std::isnan(entry.score)) entries[numbers++] = entry;
  }
  stats_.nan_scores += band_size - numbers;

  const int64_t winners = std::min(numbers, k_ - (list_.size - band_size));
  const auto better = [](const Band::Entry& a, const Band::Entry& b) {
    return a.score > b.score || (a.score == b.score && a.index < b.index);
  };
  std::nth_element(entries, entries + winners, entries + numbers, better);
  for (const Band::Entry& entry : std::span(entries, winners)) {
    list_.low[entry.index] = round_down(entry.score);
    list_.high[entry.index] = -round_down(-entry.score);
  }
  ops_->drop_below(list_, -kInfinity);
}

}  // namespace fulmen
