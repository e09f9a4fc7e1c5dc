// The calls plan their work without the heap, and so take many rows a batch at a time.

#include <memory>

#include "allocations.h"
#include "fulmen/attention.h"
#include "fulmen/scores.h"
#include "oracle.h"
#include "support.h"

namespace fulmen::test {
namespace {

FULMEN_PATH_SUITE(Bookkeeping);

/// One cache that serves as indexer keys and as attention rows, and every call on it.
struct CachedLayer {
  CachedLayer(Random& random, int64_t rows, int keys, int64_t k)
      : cache(KeyCache::from_keys(random.normals(keys * kDim).data(), keys, kDim, KeyDtype::fp32)),
        queries(random.normals(rows * kDim)),
        weights(random.normals(rows)),
        selected(rows * k),
        from_scores(rows * k),
        all_scores(rows * keys),
        out(rows * kDim) {
    for (int64_t row = 0; row < rows; ++row) lengths.push_back(row == 0 ? keys : random.between(0, keys));
    selection = {queries.data(), weights.data(), lengths.data(), rows, 1, cache.view(), {}, k};
    selection.selected = selected.data();
    ranking = {all_scores.data(), lengths.data(), rows, keys, keys, k, from_scores.data()};
    attention = {.queries = queries.data(),
                 .lengths = lengths.data(),
                 .rows = rows,
                 .heads = 1,
                 .cache = {cache.view().pages, KvDtype::fp32, kDim},
                 .layout = KvLayout::latent(kDim, 0),
                 .selected = selected.data(),
                 .k = k,
                 .out = out.data()};
  }

  void run(Context& context) {
    select(context, selection);
    scores(context, selection, ranking.columns, all_scores.data());
    top_k(context, ranking);
    sparse_attention(context, attention);
  }

  KeyCache cache;
  Floats queries;
  Floats weights;
  Ints lengths;
  Ints selected;
  Ints from_scores;
  Floats all_scores;
  Floats out;
  SelectParams selection;
  TopKParams ranking;
  AttentionParams attention;
};

TEST(AllocationCounter, SeesNewAndMappings) {
  if (!can_count_allocations()) GTEST_SKIP();
  EXPECT_GT(count_allocations([] { available_isas(); }), 0);
  Context context(1);
  EXPECT_EQ(count_allocations([&] { context.scratch(1000); }), 1);
  EXPECT_EQ(count_allocations([&] { context.scratch(1000); }), 0);
}

TEST_P(Bookkeeping, AWarmContextAllocatesNothing) {
  if (!can_count_allocations() || GetParam().load().select == nullptr) GTEST_SKIP();
  Random random(1);
  // The second splits a row's keys among the threads.
  for (const auto& [rows, keys] : {std::pair(300, 40), std::pair(1, 70000)}) {
    CachedLayer layer(random, rows, keys, 16);
    Context context = make_context(3);
    layer.run(context);
    EXPECT_EQ(count_allocations([&] { layer.run(context); }), 0) << rows << " rows";
  }
}

TEST_P(Bookkeeping, RowsPastOneBatchAreAsTheyAreAlone) {
  constexpr int64_t kRows = 4500;
  constexpr int64_t kKeys = 12;
  constexpr int64_t kK = 3;
  Random random(2);
  CachedLayer layer(random, kRows, kKeys, kK);
  Context context = make_context(2);
  layer.run(context);
  EXPECT_TRUE(same_positions(layer.selected, oracle::select(layer.selection).positions));

  oracle::Selected best;
  Floats alone(layer.out.size());
  for (int64_t row = 0; row < kRows; ++row) {
    const float* first = &layer.all_scores[row * kKeys];
    oracle::choose(std::vector<double>(first, first + layer.lengths[row]), kK, 0, 0, best);
    AttentionParams one = layer.attention;
    one.rows = 1;
    one.queries += row * kDim;
    one.lengths += row;
    one.selected += row * kK;
    one.out = &alone[row * kDim];
    sparse_attention(context, one);
  }
  EXPECT_TRUE(same_positions(layer.from_scores, best.positions));
  EXPECT_TRUE(same_bits(layer.out, alone));
}

}  // namespace
}  // namespace fulmen::test
