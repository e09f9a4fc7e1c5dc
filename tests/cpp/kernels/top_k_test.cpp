#include <cmath>

#include "fulmen/select.h"
#include "oracle.h"
#include "support.h"

namespace fulmen::test {
namespace {

FULMEN_PATH_SUITE(TopK);

struct TopKResult {
  Ints positions;
  SelectStats stats;
};

/// Without lengths, the scores are one row.
TopKResult best_of(Context& context, const Floats& scores, int64_t k, const Ints& lengths = {}) {
  const int64_t rows = std::max<int64_t>(std::ssize(lengths), 1);
  const int64_t columns = std::ssize(scores) / rows;
  Guarded<int32_t> selected(rows * k);
  const SelectStats stats = top_k(
      context, {scores.data(), lengths.empty() ? nullptr : lengths.data(), rows, columns, columns, k, selected.data()});
  return {selected.values(), stats};
}

Floats ramp(int count, float first, float step) {
  Floats scores(count);
  for (int i = 0; i < count; ++i) scores[i] = first + static_cast<float>(i) * step;
  return scores;
}

TEST_P(TopK, SeparatesScoresOneUlpApart) {
  Context context = make_context();
  EXPECT_TRUE(same_positions(best_of(context, ramp(20000, 1, 0x1p-23F), 2048).positions, sequence(17952, 19999)));
}

TEST_P(TopK, APlateauGoesToItsLowestPositions) {
  Floats scores(8220);
  scores.resize(8320, 1);
  Context context = make_context(3);
  for (int run = 0; run < 20; ++run) {
    ASSERT_TRUE(
        same_positions(best_of(context, scores, 2048).positions, joined(sequence(0, 1947), sequence(8220, 8319))));
  }
}

TEST_P(TopK, CountsNanAndRanksInfinitiesAndZeros) {
  Context context = make_context();
  const TopKResult with_nan = best_of(context, {kNan, 3, kNan, 1}, 3);
  EXPECT_EQ(with_nan.positions, (Ints{1, 3, -1}));
  EXPECT_EQ(with_nan.stats.nan_scores, 2);
  EXPECT_EQ(best_of(context, {1, kInf, -kInf, 2, kInf}, 3).positions, (Ints{1, 3, 4}));
  EXPECT_EQ(best_of(context, {-kInf, 5, -kInf, -kInf}, 3).positions, (Ints{0, 1, 2}));
  EXPECT_EQ(best_of(context, {-0.0F, 0, -0.0F, 0}, 2).positions, (Ints{0, 1}));
}

TEST_P(TopK, AListFullOfNanStillTakesMinusInfinity) {
  Context context = make_context();
  Floats scores(3000, kNan);
  scores.resize(4000, -kInf);
  const TopKResult result = best_of(context, scores, 3);
  EXPECT_EQ(result.positions, (Ints{3000, 3001, 3002}));
  EXPECT_EQ(result.stats.nan_scores, 3000);
}

TEST_P(TopK, OnlyTheLengthHidesAPosition) {
  Context context = make_context();
  EXPECT_EQ(best_of(context, {-3, -1, -2, -5, 0, 0}, 2, {4}).positions, (Ints{1, 2}));
  EXPECT_EQ(best_of(context, {5, 9, 7, 8, 6, 4}, 4, {3}).positions, (Ints{0, 1, 2, -1}));
  EXPECT_EQ(best_of(context, {1, 1, 1, 1}, 2, {-2, -1, 0, 1}).positions, (Ints{-1, -1, -1, -1, -1, -1, 0, -1}));
  EXPECT_EQ(best_of(context, {}, 2).positions, (Ints{-1, -1}));
}

TEST_P(TopK, PositionsAreRelativeToTheirRow) {
  Context context = make_context();
  EXPECT_EQ(best_of(context, {9, 9, 9, kNan, 1, 5, 3, 4}, 2, {3, 4}).positions, (Ints{0, 1, 1, 3}));
}

TEST_P(TopK, TakesAnyK) {
  Context context = make_context();
  EXPECT_TRUE(same_positions(best_of(context, ramp(1000, 0, 1), 705).positions, sequence(295, 999)));
  for (const int k : {1, 192, 2051}) {
    EXPECT_TRUE(same_positions(best_of(context, ramp(9000, 0, 1), k).positions, sequence(9000 - k, 8999))) << k;
  }
}

float hard_score(Random& random, int kind) {
  switch (kind) {
    case 0: return random.normal();
    case 1: return std::round(random.normal());
    case 2: return 1 + 0x1p-23F * static_cast<float>(random.between(0, 40));
    case 3: return std::bit_cast<float>(static_cast<uint32_t>(random.bits()));
    case 4: return random.pick({kNan, kInf, -kInf, 0.0F, -0.0F, 0x1p-149F, -0x1p-149F, 0x1.FFFFFEp127F});
    case 5: return random.one_in(300) ? random.normal() : kNan;
    default: return random.one_in(300) ? -0x1.FFFFFEp127F : random.pick({-kInf, kNan});
  }
}

TEST_P(TopK, MatchesAFullSort) {
  for (int seed = 0; seed < 70; ++seed) {
    Random random(seed);
    const bool long_enough_to_split = seed < 7;
    const int64_t rows = long_enough_to_split ? 1 : random.between(1, 4);
    const int columns = long_enough_to_split ? 100000 : random.between(1, random.pick({130, 5000}));
    const int64_t stride = columns + random.between(0, 3);
    const int64_t k = random.between(1, random.pick({3, 70, 3000}));
    Floats scores((rows - 1) * stride + columns);
    for (float& score : scores) score = hard_score(random, seed % 7);
    Ints lengths(rows, columns);
    oracle::Selected expected;
    for (int64_t row = 0; row < rows; ++row) {
      if (row + 1 < rows) lengths[row] = random.between(-2, columns);
      const std::vector<double> visible(&scores[row * stride], &scores[row * stride] + std::max(lengths[row], 0));
      oracle::choose(visible, k, 0, 0, expected);
    }
    Context context = make_context(long_enough_to_split ? 3 : 1 + seed % 2);
    Guarded<int32_t> selected(rows * k);
    const SelectStats stats =
        top_k(context, {scores.data(), lengths.data(), rows, columns, stride, k, selected.data()});
    ASSERT_TRUE(same_positions(selected.values(), expected.positions)) << "seed " << seed;
    ASSERT_EQ(stats.nan_scores, expected.nan_scores) << "seed " << seed;
  }
}

TEST_P(TopK, NoOrderOfScoresCostsMuchWorkOrScratch) {
  constexpr int kCount = 1 << 17;
  Context context = make_context(2);
  for (const float step : {0.0F, 1.0F, -1.0F}) {
    const TopKResult result = best_of(context, ramp(kCount, 1, step), 2048);
    const int first = step > 0 ? kCount - 2048 : 0;
    EXPECT_TRUE(same_positions(result.positions, sequence(first, first + 2047))) << step;
    EXPECT_LT(result.stats.rescored, kCount / 4) << step;
  }
  EXPECT_LT(context.scratch_bytes(), kCount * 4);
}

TEST_P(TopK, BadInputIsNamed) {
  Context context = make_context();
  const Floats scores(4);
  Ints out(4);
  EXPECT_TRUE(fails_naming([&] { best_of(context, scores, 0); }, {"k is 0"}));
  EXPECT_TRUE(fails_naming([&] { best_of(context, scores, 1, {2, 3}); }, {"row 1", "length 3", "only 2"}));
  EXPECT_TRUE(fails_naming([&] { top_k(context, {scores.data(), nullptr, -1, 4, 4, 1, out.data()}); }, {"rows is -1"}));
  EXPECT_TRUE(fails_naming([&] { top_k(context, {scores.data(), nullptr, 1, -4, 4, 1, out.data()}); }, {"is -4"}));
  EXPECT_TRUE(fails_naming([&] { top_k(context, {nullptr, nullptr, 1, 4, 4, 1, out.data()}); }, {"scores", "null"}));
  EXPECT_EQ(top_k(context, {.k = 1}).nan_scores, 0);
}

}  // namespace
}  // namespace fulmen::test
