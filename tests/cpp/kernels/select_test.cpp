#include "fulmen/select.h"

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>

#include "formats/numbers.h"
#include "indexer/exact_scorer.h"
#include "oracle.h"
#include "support.h"

namespace fulmen::test {
namespace {

FULMEN_PATH_SUITE(Select);

struct Result {
  Ints positions;
  SelectStats stats;
};

Result run_select(Context& context, SelectParams params) {
  Guarded<int32_t> selected(params.rows * params.groups() * params.k);
  params.selected = selected.data();
  const SelectStats stats = select(context, params);
  return {selected.values(), stats};
}

/// Vectors of kDim, from their first few elements.
Floats padded(const std::vector<Floats>& vectors) {
  Floats all(vectors.size() * kDim);
  for (std::size_t i = 0; i < vectors.size(); ++i) std::copy(vectors[i].begin(), vectors[i].end(), &all[i * kDim]);
  return all;
}

/// Keys that get these scores from unit_query.
Floats keys_scoring(const Floats& scores) {
  Floats keys(scores.size() * kDim);
  for (std::size_t i = 0; i < scores.size(); ++i) keys[i * kDim] = scores[i];
  return keys;
}

KeyCache cache_of(const Floats& keys, KeyDtype dtype, int64_t page_size = 64) {
  return KeyCache::from_keys(keys.data(), std::ssize(keys) / kDim, kDim, dtype, page_size);
}

/// One row with one head, which reads a key's first element.
SelectParams unit_query(const KeyCacheView& keys, const int32_t& length, int64_t k, const PageTable& table = {}) {
  static const Floats query = padded({{1}});
  return {query.data(), query.data(), &length, 1, 1, keys, table, k};
}

PageTable table_of(const Ints& pages) { return {pages.data(), 1, std::ssize(pages)}; }

void store_by_table(KeyCache& cache, const Ints& pages, const Floats& keys) {
  std::vector<int64_t> slots(keys.size() / kDim);
  for (int64_t i = 0; i < std::ssize(slots); ++i) slots[i] = oracle::slot_of(cache.view().pages, table_of(pages), 0, i);
  cache.store(slots, keys.data());
}

TEST_P(Select, FindsPagesPastFourGibibytes) {
  Context context = make_context();
  for (const KeyDtype dtype : kKeyDtypes) {
    KeyCache cache(4287, 4, kDim, dtype, 1002240);
    const Ints pages = {2143, 0, 4286};
    store_by_table(cache, pages, keys_scoring({1, 8, 1, 1, 1, 1, 8, 1, 1, 1, 1, 8}));
    EXPECT_EQ(run_select(context, unit_query(cache.view(), 12, 3, table_of(pages))).positions, (Ints{1, 6, 11}));
    for (const int64_t offset : {int64_t{2147800320}, int64_t{4295600640}}) {
      EXPECT_NE(read_unaligned<uint32_t>(cache.view().pages.data + offset), 0U);
    }
  }
}

TEST_P(Select, IgnoresLeftoversInAPage) {
  Context context = make_context();
  for (const KeyDtype dtype : kKeyDtypes) {
    for (const float leftover : {99.0F, kNan}) {
      const KeyCache cache = cache_of(keys_scoring({1, 3, 2, leftover, leftover, leftover}), dtype, 8);
      const Result result = run_select(context, unit_query(cache.view(), 3, 2));
      EXPECT_EQ(result.positions, (Ints{1, 2}));
      EXPECT_EQ(result.stats.nan_scores, 0);
    }
  }
}

TEST_P(Select, IsTheSameAtAnyPageSizeAndAfterAPageMoves) {
  Context context = make_context();
  Random random(3);
  Floats scores(130);
  for (int i = 0; i < 130; ++i) scores[i] = static_cast<float>(37 * i % 131);
  for (const int page_size : {1, 16, 64, 256}) {
    const int used = 129 / page_size + 1;
    KeyCache cache(used + 1, page_size, kDim, KeyDtype::bf16);
    Ints pages = random.permutation(used);
    store_by_table(cache, pages, keys_scoring(scores));
    EXPECT_EQ(run_select(context, unit_query(cache.view(), 130, 4, table_of(pages))).positions, (Ints{7, 46, 53, 92}));
    const Pages& pool = cache.view().pages;
    int32_t& moved = pages[46 / page_size];
    std::memcpy(pool.data + used * pool.stride, pool.data + moved * pool.stride, pool.stride);
    std::memset(pool.data + moved * pool.stride, 0xFF, pool.stride);
    moved = used;
    EXPECT_EQ(run_select(context, unit_query(cache.view(), 130, 4, table_of(pages))).positions, (Ints{7, 46, 53, 92}));
  }
}

TEST_P(Select, ReturnsPositionsAndNotSlots) {
  Context context = make_context();
  KeyCache cache(8, 4, kDim, KeyDtype::fp8);
  const Ints pages = {7, 2};
  store_by_table(cache, pages, keys_scoring({1, 9, 1, 1, 1, 9}));
  EXPECT_EQ(run_select(context, unit_query(cache.view(), 6, 2, table_of(pages))).positions, (Ints{1, 5}));
}

TEST_P(Select, AZeroKeyScoresZero) {
  Context context = make_context();
  for (const KeyDtype dtype : kKeyDtypes) {
    const KeyCache cache = cache_of(keys_scoring({0, -1, 0, 1}), dtype);
    const Result result = run_select(context, unit_query(cache.view(), 4, 3));
    EXPECT_EQ(result.positions, (Ints{0, 1, 3}));
    EXPECT_EQ(result.stats.nan_scores, 0);
  }
}

TEST_P(Select, ZeroKeysOfEitherSignAreNotRescored) {
  Context context = make_context();
  Random random(4);
  for (const KeyDtype dtype : kKeyDtypes) {
    Floats keys = keys_scoring(Floats(2000, 0));
    for (float& value : keys) value = random.pick({0.0F, -0.0F});
    keys[1500L * kDim] = 1;
    keys[1600L * kDim] = kNan;
    const KeyCache cache = cache_of(keys, dtype);
    const Result result = run_select(context, unit_query(cache.view(), 2000, 3));
    EXPECT_EQ(result.positions, (Ints{0, 1, 1500})) << name_of(dtype);
    EXPECT_EQ(result.stats.nan_scores, 1);
    EXPECT_LE(result.stats.rescored, 2);
  }
}

TEST_P(Select, RanksAFewKeysThatRecurInNoOrder) {
  Context context = make_context();
  Random random(5);
  for (const KeyDtype dtype : kKeyDtypes) {
    const Floats common = random.normals(kDim);
    Floats keys;
    for (int key = 0; key < 3000; ++key) {
      keys.insert(keys.end(), common.begin(), common.end());
      keys.back() = static_cast<float>(random.between(0, 40)) / 16;
    }
    // The last dimension decides, by less than a float can tell.
    const KeyCache cache = cache_of(keys, dtype);
    Floats queries = common;
    queries.back() = 0;
    queries.resize(2L * kDim);
    queries.back() = 1;
    const Floats weights = {1, 1e-9F};
    const int32_t length = 3000;
    SelectParams params = unit_query(cache.view(), length, 700);
    params.queries = queries.data();
    params.weights = weights.data();
    params.heads = 2;
    EXPECT_EQ(run_select(context, params).positions, oracle::select(params).positions) << name_of(dtype);
  }
}

TEST_P(Select, KeepsHeadWeightsInFullPrecision) {
  Context context = make_context();
  const Floats axes = padded({{1, 0}, {0, 1}});
  const int32_t length = 2;
  for (const KeyDtype dtype : kKeyDtypes) {
    const KeyCache cache = cache_of(axes, dtype);
    for (const float excess : {0x1p-9F, 0x1p-23F}) {
      const Floats weights = {1, 1 + excess};
      EXPECT_EQ(run_select(context, {axes.data(), weights.data(), &length, 1, 2, cache.view(), {}, 1}).positions,
                Ints{1});
    }
  }
}

TEST_P(Select, EachHeadPicksItsOwnBlocks) {
  Context context = make_context();
  const Floats axes = padded({{1, 0}, {0, 1}});
  const Floats keys = padded({{9, 0}, {0, 1}, {1, 8}, {-3, 0}, {5, 5}, {5, 5}, {-1, -1}});
  const int32_t length = 7;
  for (const KeyDtype dtype : kKeyDtypes) {
    for (const int page_size : {1, 2, 3, 64}) {
      const KeyCache cache = cache_of(keys, dtype, page_size);
      const SelectParams params = {axes.data(), nullptr, &length, 1, 2, cache.view(), {}, 2, 2, 0, 1};
      EXPECT_EQ(run_select(context, params).positions, (Ints{0, 3, 1, 3})) << name_of(dtype);
    }
  }
}

TEST_P(Select, TakesNoRowsAndNoKeys) {
  Context context = make_context(2);
  const KeyCache cache = cache_of({}, KeyDtype::fp8);
  EXPECT_EQ(run_select(context, {.heads = 1, .keys = cache.view(), .k = 4}).positions, Ints{});
  for (const int32_t length : {0, -1, std::numeric_limits<int32_t>::min()}) {
    EXPECT_EQ(run_select(context, unit_query(cache.view(), length, 2)).positions, (Ints{-1, -1}));
  }
}

/// A random call and the oracle's answer. Every byte outside a visible key is a NaN code.
class Problem {
 public:
  /// `decodes_blocks` makes it a step of MiniMax M3.
  explicit Problem(int seed, bool decodes_blocks = false) : random_(seed) {
    const auto data = static_cast<Data>(seed / kKeyDtypeCount % static_cast<int>(Data::count));
    params.keys.dtype = kKeyDtypes[seed % kKeyDtypeCount];
    const int longest = decodes_blocks ? draw_blocks() : draw_shape();
    draw_pages(data, longest);
    queries_ = make_queries(random_, data, params.rows, params.heads, params.keys.dim);
    params.queries = queries_.values.data();
    params.weights = params.block_size > 0 ? nullptr : queries_.weights.data();
    expected = oracle::select(params);
    description = concat("seed ", seed, ": ", name_of(params.keys.dtype), ", data ", static_cast<int>(data), ", ",
                         params.rows, " x ", params.heads, " x ", params.keys.dim, ", ", longest, " keys, k ", params.k,
                         ", blocks of ", params.block_size);
  }

  SelectParams params;
  oracle::Selected expected;
  std::string description;

 private:
  /// Returns the longest length, which is as large as a fixed amount of work allows.
  int draw_shape() {
    params.heads = random_.between(1, random_.pick({3, 14, 70}));
    params.keys.dim = int64_t{32} * random_.between(1, random_.pick({4, 9}));
    params.rows = random_.between(1, random_.pick({1, 4, params.heads > 14 ? 2 : 20}));
    const int64_t affordable = 2'500'000 / (params.rows * (params.heads + 4) * params.keys.dim);
    const auto most = static_cast<int>(std::clamp<int64_t>(affordable, 70, 5000));
    const int longest = random_.one_in(8) ? random_.between(1, 130) : random_.between(most * 2 / 3, most);
    params.block_size = random_.one_in(4) ? random_.pick({1, 2, 3, 16, 100, 128}) : 0;
    const int units = longest / std::max(static_cast<int>(params.block_size), 1) + 1;
    const int k = random_.between(1, random_.pick({2, units / 30 + 1, units / 5 + 1, units + 9}));
    params.k = k;
    if (random_.one_in(3)) {
      params.keep_first = random_.between(0, std::min(k, 70));
      params.keep_last = random_.between(0, std::min(k - static_cast<int>(params.keep_first), 70));
    }
    return longest;
  }

  int draw_blocks() {
    params.rows = 1;
    params.heads = random_.between(1, kFewHeads);
    params.keys.dim = kBestDim;
    params.block_size = random_.pick({64, 128, 192});
    params.k = random_.between(2, 9);
    params.keep_first = random_.between(0, 1);
    params.keep_last = random_.between(0, 1);
    return random_.between(1, random_.pick({900, 900, 4500}));
  }

  void draw_pages(Data data, int longest) {
    const auto rows = static_cast<int>(params.rows);
    const int page_size = random_.pick({1, 3, 16, 64, 100, 256});
    const int width = (longest + page_size - 1) / page_size;
    const bool paged = !random_.one_in(5);
    const bool table_per_row = paged && rows <= 4 && random_.one_in(3);
    const int requests = table_per_row ? rows : (paged ? random_.between(1, std::min(rows, 3)) : 1);
    const bool causal = random_.one_in(2);
    for (int row = 0; row < rows; ++row) {
      row_request_.push_back(table_per_row ? row : requests - 1 - row * requests / rows);
      lengths_.push_back(causal || row + 1 == rows ? longest - (rows - 1 - row) : random_.between(-2, longest));
    }
    const int64_t row_bytes = key_bytes(params.keys.dtype, params.keys.dim).total();
    const int64_t stride = page_size * row_bytes + random_.pick({0, 0, 1, 64});
    const int pages = requests * width + 1;
    memory_.assign(pages * stride, 0xFF);
    params.keys.pages = {raw(memory_), pages, page_size, stride};
    params.lengths = lengths_.data();
    table_ = random_.permutation(pages);
    const int shared = random_.pick({0, width / 2, width});  // a common prefix
    for (int64_t request = 1; request < requests; ++request) {
      std::copy_n(table_.begin(), shared, &table_[request * width]);
    }
    if (paged) params.table = {table_.data(), requests, width, table_per_row ? nullptr : row_request_.data()};

    std::vector<int64_t> slots;
    for (int64_t request = 0; request < requests; ++request) {
      int length = 0;
      for (int row = 0; row < rows; ++row) length = std::max(length, row_request_[row] == request ? lengths_[row] : 0);
      const PageTable own = {paged ? &table_[request * width] : nullptr, 1, width};
      for (int position = 0; position < length; ++position) {
        slots.push_back(oracle::slot_of(params.keys.pages, own, 0, position));
      }
      for (int page = (length + page_size - 1) / page_size; page < width; ++page) table_[request * width + page] = -1;
    }
    write_keys(random_, data, params.keys, slots);
  }

  Random random_;
  Bytes memory_;
  Ints table_;
  Ints row_request_;
  Ints lengths_;
  Queries queries_;
};

void check(Context& context, const Problem& problem) {
  SCOPED_TRACE(concat(problem.description, ", ", context.threads(), " threads"));
  const Result result = run_select(context, problem.params);
  EXPECT_TRUE(same_positions(result.positions, problem.expected.positions));
  EXPECT_EQ(result.stats.nan_scores, problem.expected.nan_scores);
}

TEST_P(Select, MatchesTheOracleOnHardData) {
  static std::map<int, Problem> shared_by_paths;
  // Contexts are reused, so each call finds another's leftovers in its scratch.
  Context contexts[] = {make_context(1), make_context(2), make_context(5)};
  constexpr int kSeeds = 3 * kKeyDtypeCount * static_cast<int>(Data::count);
  for (int seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    check(contexts[seed % 7 % 3], shared_by_paths.try_emplace(seed, seed).first->second);
  }
  const char* more = std::getenv("FULMEN_TEST_SEEDS");  // for a longer search
  for (int seed = kSeeds; more != nullptr && seed < std::stoi(more) && !HasFailure(); ++seed) {
    check(contexts[seed % 7 % 3], Problem(seed));
  }
}

TEST_P(Select, ALoneRowOfBlocksMatchesTheOracleOnHardData) {
  static std::map<int, Problem> shared_by_paths;
  Context contexts[] = {make_context(1), make_context(3)};
  for (int seed = 0; seed < kKeyDtypeCount * static_cast<int>(Data::count) && !HasFailure(); ++seed) {
    const KeyDtype dtype = kKeyDtypes[seed % kKeyDtypeCount];
    if (dtype != KeyDtype::fp8 && dtype != KeyDtype::fp8_unscaled && dtype != KeyDtype::bf16) continue;
    check(contexts[seed % 2], shared_by_paths.try_emplace(seed, seed, true).first->second);
  }
}

/// Their common part is summed once, which is right only where every sum is exact.
TEST_P(Select, KeysThatAreAlikeGetTheDefinedBits) {
  const Context context = make_context();
  if (context.kernels().select == nullptr) GTEST_SKIP() << "this path scores every key whole";
  constexpr int32_t kKeys = 700;
  constexpr int64_t kWide = 128;
  for (int seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const KeyDtype dtype = std::array{KeyDtype::fp8, KeyDtype::int8, KeyDtype::fp8_unscaled}[seed % 3];
    const auto spread = [&](Floats values) {
      for (float& value : values) value = std::ldexp(value, random.between(-12, 4));
      return values;
    };
    const Floats common = spread(random.normals(kWide));
    KeyCache cache(1, kKeys, kWide, dtype);
    for (int64_t slot = 0; slot < kKeys; ++slot) {
      cache.store({&slot, 1}, common.data());
      const oracle::KeyPlace key = oracle::key_at(cache.view(), slot);
      key.values[random.between(0, slot < 600 ? 20 : 127)] = slot == 99 ? 0x7F : random.between(0, 120);
      const float scale = slot == 300 ? 2 : (seed < 6 ? 0.25F : 0.7F);
      if (dtype != KeyDtype::fp8_unscaled) std::memcpy(key.scales, &scale, sizeof scale);
    }
    const Floats queries = spread(random.normals(3 * kWide));
    const Floats weights = random.normals(3);
    const SelectParams params = {queries.data(), weights.data(), &kKeys, 1, 3, cache.view()};
    const SelectOps& ops = *context.kernels().select;
    Context lender(1);
    Arena arena(lender.scratch(measure<ExactScorer>(ops, params)));
    Ints positions(kKeys);
    std::iota(positions.begin(), positions.end(), 0);
    std::vector<double> found(kKeys);
    ExactScorer(arena, ops, params).score(0, positions, found.data());
    const std::vector<double> query = oracle::quantised(dtype, queries.data(), 3, kWide);
    for (int64_t slot = 0; slot < kKeys; ++slot) {
      const oracle::KeyPlace key = oracle::key_at(cache.view(), slot);
      const double exact = oracle::score(query, weights.data(), oracle::decode(dtype, key.values, key.scales, kWide));
      ASSERT_TRUE(found[slot] == exact || (std::isnan(found[slot]) && std::isnan(exact)))
          << "seed " << seed << ", key " << slot;
    }
  }
}

TEST_P(Select, RescoresLittleOfOrdinaryData) {
  constexpr int32_t kCount = 3000;
  Context context = make_context(2);
  for (const KeyDtype dtype : kKeyDtypes) {
    Random random(4);
    const KeyCache cache = KeyCache::from_keys(random.normals(int64_t{kCount} * 128).data(), kCount, 128, dtype);
    const Queries query = make_queries(random, Data::ordinary, 1, 64, 128);
    const SelectParams params = {query.values.data(), query.weights.data(), &kCount, 1, 64, cache.view(), {}, 256};
    static std::map<KeyDtype, oracle::Selected> expected;
    if (!expected.contains(dtype)) expected[dtype] = oracle::select(params);
    const Result result = run_select(context, params);
    EXPECT_TRUE(same_positions(result.positions, expected[dtype].positions)) << name_of(dtype);
    EXPECT_LT(result.stats.rescored, kCount / 30) << name_of(dtype);
  }
}

TEST_P(Select, DoesNotRescoreAPlateauOfZeros) {
  constexpr int32_t kCount = 8000;
  Context context = make_context(2);
  Floats scores(kCount, -1);
  for (int i = 40; i < kCount; i += 80) scores[i] = 1;
  for (const KeyDtype dtype : kKeyDtypes) {
    const KeyCache cache = cache_of(keys_scoring(scores), dtype);
    // A head of zeros and a head with no weight do not lift the plateau.
    const Floats query = padded({{1}, {0}, {-1}});
    const Floats weights = {1, 1, 0};
    const SelectParams params = {query.data(), weights.data(), &kCount, 1, 3, cache.view(), {}, 1024};
    const Result result = run_select(context, params);
    EXPECT_TRUE(same_positions(result.positions, oracle::select(params).positions)) << name_of(dtype);
    EXPECT_LT(result.stats.rescored, kCount / 20) << name_of(dtype);
  }
}

TEST_P(Select, ADotProductBarelyAboveZeroBeatsThePlateau) {
  // The fast types round the last key's small element away, and so see a negative dot product.
  std::vector<Floats> keys(500, {-1});
  keys.push_back({448, 448, -0x1p-4F, 0x3p-6F, 0x3p-6F});
  const Floats query = padded({{1, -1, 1, 1, 1}});
  const int32_t length = 501;
  Context context = make_context(1);
  const KeyCache cache = cache_of(padded(keys), KeyDtype::fp8);
  const SelectParams params = {query.data(), query.data(), &length, 1, 1, cache.view(), {}, 2};
  EXPECT_EQ(run_select(context, params).positions, (Ints{0, 500}));
}

TEST_P(Select, AVanishingWeightStillBeatsThePlateau) {
  std::vector<Floats> keys(500, {-1, -1});
  keys.push_back({-1, 1});
  const Floats query = padded({{1, 0}, {0, 1}});
  const Floats weights = {0x1p100F, 0x1p-100F};
  const int32_t length = 501;
  Context context = make_context(1);
  for (const KeyDtype dtype : kKeyDtypes) {
    const KeyCache cache = cache_of(padded(keys), dtype);
    const SelectParams params = {query.data(), weights.data(), &length, 1, 2, cache.view(), {}, 2};
    EXPECT_EQ(run_select(context, params).positions, (Ints{0, 500})) << name_of(dtype);
  }
}

TEST_P(Select, SkipsOnlyTheZeroBlocksOfEachHead) {
  constexpr int32_t kCount = 700;
  Context context = make_context(2);
  for (int seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const int blocks = random.pick({3, 7, 67});
    const int dim = 32 * blocks;
    const int heads = random.between(1, blocks > 64 ? 4 : 13);
    const int run = random.between(1, 5);
    Queries query = make_queries(random, Data::ordinary, 1, heads, dim);
    for (int i = 0; i < heads * dim; ++i) {
      if ((i / dim / run + i % dim / 32 + seed) % 3 != 0) query.values[i] = 0;
    }
    const int32_t length = blocks > 64 ? 100 : kCount;
    const KeyCache cache = KeyCache::from_keys(random.normals(int64_t{length} * dim).data(), length, dim,
                                               kKeyDtypes[seed % kKeyDtypeCount]);
    const SelectParams params = {query.values.data(), query.weights.data(), &length, 1, heads, cache.view(), {}, 40};
    EXPECT_TRUE(same_positions(run_select(context, params).positions, oracle::select(params).positions)) << seed;
  }
}

TEST_P(Select, TiedAndSortedScoresTakeLinearWork) {
  constexpr int32_t kCount = 12000;
  Context context = make_context(2);
  for (const float step : {0.0F, 0x1p-23F, -0x1p-23F, 1.0F, -1.0F}) {
    Floats scores(kCount);
    for (int i = 0; i < kCount; ++i) scores[i] = 1 + static_cast<float>(step < 0 ? i - kCount : i) * step;
    for (const KeyDtype dtype : {KeyDtype::fp8, KeyDtype::fp32}) {
      const KeyCache cache = cache_of(keys_scoring(scores), dtype);
      const SelectParams params = unit_query(cache.view(), kCount, 1024);
      const Result result = run_select(context, params);
      EXPECT_TRUE(same_positions(result.positions, oracle::select(params).positions)) << step;
      EXPECT_LE(result.stats.rescored, 3 * kCount) << step;
    }
  }
}

TEST_P(Select, ScratchIsSmallAtAMillionKeys) {
  // Scratch is laid out before any task runs, so an executor that runs none measures it at no cost.
  struct Idle final : Executor {
    [[nodiscard]] int threads() const override { return count; }
    void run(int64_t /*count*/, Task /*task*/) override {}
    int count = 1;
  };
  const Floats queries(std::size_t{256} * 64 * 128);
  const Ints lengths(256, 1 << 20);
  for (const KeyDtype dtype : kKeyDtypes) {
    const KeyCache cache(1 << 14, 64, 128, dtype);
    for (const int threads : {1, 2, 64}) {
      const auto executor = std::make_shared<Idle>();
      executor->count = threads;
      Context context(executor, GetParam().load());
      for (const int rows : {1, 17, 256}) {
        run_select(context, {queries.data(), queries.data(), lengths.data(), rows, 64, cache.view(), {}, 2048});
      }
      EXPECT_LT(context.scratch_bytes() / threads, 16 << 20) << name_of(dtype) << ", " << threads << " threads";
    }
  }
}

TEST_P(Select, SearchesAMillionKeys) {
  Context context = make_context(2);
  KeyCache cache(2, 64, kDim, KeyDtype::mxfp4);
  Ints pages(1 << 14, 0);
  store_by_table(cache, {0, 1}, keys_scoring(Floats(64 + 2, 1)));
  store_by_table(cache, {1}, keys_scoring({1, 2}));
  pages[5] = pages[8192] = pages[16383] = 1;
  EXPECT_EQ(run_select(context, unit_query(cache.view(), 1 << 20, 4, table_of(pages))).positions,
            (Ints{0, 5 * 64 + 1, 8192 * 64 + 1, 16383 * 64 + 1}));
  EXPECT_LT(context.scratch_bytes(), 1 << 20);
}

TEST_P(Select, BadInputIsNamed) {
  Context context = make_context();
  const KeyCache cache = cache_of(keys_scoring(Floats(10, 1)), KeyDtype::fp8, 4);
  const auto fails = [&](FunctionRef<void(SelectParams&)> spoil, std::initializer_list<std::string_view> words) {
    const int32_t length = 9;
    Ints selected(4);
    SelectParams params = unit_query(cache.view(), length, 4);
    params.selected = selected.data();
    spoil(params);
    return fails_naming([&] { select(context, params); }, words);
  };
  const Ints pages = {0, 1, 3, 2, -1, 0};
  const int32_t too_long = 11;
  EXPECT_TRUE(fails([](auto& p) { p.k = 0; }, {"k is 0"}));
  EXPECT_TRUE(fails([](auto& p) { p.heads = -2; }, {"heads is -2"}));
  EXPECT_TRUE(fails([](auto& p) { p.rows = -1; }, {"rows is -1"}));
  EXPECT_TRUE(fails([](auto& p) { p.block_size = -8; }, {"block_size is -8"}));
  EXPECT_TRUE(fails([](auto& p) { p.keep_first = 5; }, {"keep_first is 5", "and 4"}));
  EXPECT_TRUE(fails([](auto& p) { p.keep_first = p.keep_last = 3; }, {"keep_last", "is 3", "and 1"}));
  EXPECT_TRUE(fails([](auto& p) { p.keys.dim = 40; }, {"dimension is 40"}));
  EXPECT_TRUE(fails([](auto& p) { p.keys.dtype = KeyDtype::bf16; }, {"stride is 144", "256"}));
  EXPECT_TRUE(fails([](auto& p) { p.weights = nullptr; }, {"weights", "null"}));
  EXPECT_TRUE(fails([&](auto& p) { p.lengths = &too_long; }, {"length 11", "only 10"}));
  EXPECT_TRUE(fails([&](auto& p) { p.table = {pages.data(), 1, 2}; }, {"length 9", "only 8"}));
  EXPECT_TRUE(fails([&](auto& p) { p.table = {pages.data(), 1, 3}; }, {"[0][2] is page 3", "3 pages"}));
  EXPECT_TRUE(fails([&](auto& p) { p.table = {pages.data(), 2, 3, &pages[1]}; }, {"[1][1] is page -1"}));
  EXPECT_TRUE(fails([&](auto& p) { p.table = {pages.data(), 2, 3, &pages[3]}; }, {"request 2"}));
  EXPECT_TRUE(fails([&](auto& p) { p.table = {pages.data(), 2, 3}; }, {"2 rows for 1"}));
}

}  // namespace
}  // namespace fulmen::test
