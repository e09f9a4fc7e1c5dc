#include "fulmen/attention.h"

#include <cmath>
#include <numeric>

#include "formats/numbers.h"
#include "oracle.h"
#include "support.h"

namespace fulmen::test {
namespace {

FULMEN_PATH_SUITE(Attention);

struct Output {
  Floats values;
  Floats log_sum_exp;
};

/// A call without its paging: each request's cache rows by position.
struct AttentionProblem {
  KvDtype dtype = KvDtype::fp32;
  KvLayout layout;
  int64_t value_rope_dim = 0;  ///< the part of the value that is RoPE, as in V4
  int64_t heads = 1;
  int64_t groups = 1;
  int64_t unit = 1;
  int64_t k = 0;  ///< 0: dense
  float scale = 1;
  bool bf16 = false;
  std::vector<Floats> caches;
  Ints row_request;
  Ints lengths;
  Ints selected;
  Floats queries;

  [[nodiscard]] int64_t rows() const { return std::ssize(lengths); }

  [[nodiscard]] int64_t rope_dim() const { return layout.key_dim - layout.value_dim + value_rope_dim; }

  [[nodiscard]] Ints attended(int64_t row, int64_t group) const {
    if (k == 0) return sequence(0, std::max(lengths[row], 0) - 1);
    Ints positions;
    for (const int32_t entry : std::span(&selected[(row * groups + group) * k], k)) {
      for (int64_t i = 0; entry >= 0 && i < unit && entry * unit + i < lengths[row]; ++i) {
        positions.push_back(static_cast<int32_t>(entry * unit + i));
      }
    }
    return positions;
  }
};

/// A problem in shuffled pages. Every row that nothing attends to is NaN.
class Paged {
 public:
  Paged(const AttentionProblem& problem, int64_t page_size) : problem_(problem) {
    const int64_t width = problem.layout.width();
    const auto requests = std::ssize(problem.caches);
    const int64_t table_width = std::ssize(problem.caches[0]) / width / page_size + 1;
    const int64_t stride = page_size * kv_row_bytes(problem.dtype, width, problem.rope_dim()) + page_size % 2;
    pages_ = Random(page_size).permutation(requests * table_width);
    memory_.assign(pages_.size() * stride, 0xFF);
    cache_ = {{raw(memory_), std::ssize(pages_), page_size, stride}, problem.dtype, width, problem.rope_dim()};
    table_ = {pages_.data(), requests, table_width, problem.row_request.data()};
    std::vector slots(requests, std::vector<int64_t>(problem.caches[0].size() / width, -1));
    for (int64_t i = 0; i < problem.rows() * problem.groups; ++i) {
      const int64_t row = i / problem.groups;
      for (const int32_t position : problem.attended(row, i % problem.groups)) {
        slots[problem.row_request[row]][position] = oracle::slot_of(cache_.pages, table_, row, position);
      }
    }
    for (int64_t i = 0; i < requests; ++i) store_kv(cache_, slots[i], problem.caches[i].data());
  }

  /// Makes one call for every `batch` rows.
  Output attend(Context& context, int64_t batch) const {
    const AttentionProblem& p = problem_;
    Guarded<float> values(p.rows() * p.heads * p.layout.value_dim);
    Guarded<float> log_sum_exp(p.rows() * p.heads);
    for (int64_t row = 0; row < p.rows(); row += batch) {
      sparse_attention(context, {.queries = &p.queries[row * p.heads * p.layout.key_dim],
                                 .lengths = &p.lengths[row],
                                 .rows = std::min(batch, p.rows() - row),
                                 .heads = p.heads,
                                 .cache = cache_,
                                 .layout = p.layout,
                                 .table = {table_.pages, table_.requests, table_.width, table_.row_request + row},
                                 .selected = p.k == 0 ? nullptr : &p.selected[row * p.groups * p.k],
                                 .k = p.k,
                                 .groups = p.groups,
                                 .unit = p.unit,
                                 .scale = p.scale,
                                 .out = values.data() + row * p.heads * p.layout.value_dim,
                                 .log_sum_exp = log_sum_exp.data() + row * p.heads,
                                 .allow_bf16 = p.bf16});
    }
    return {values.values(), log_sum_exp.values()};
  }

 private:
  const AttentionProblem& problem_;
  Ints pages_;
  Bytes memory_;
  KvCacheView cache_;
  PageTable table_;
};

/// Some lists are every entry in order, as on a short row; the others are shuffled, with -1 anywhere.
void draw_selections(Random& random, AttentionProblem& p) {
  for (int64_t i = 0; i < p.rows() * p.groups; ++i) {
    const int64_t units = (std::max(p.lengths[i / p.groups], 0) + p.unit - 1) / p.unit;
    const bool whole = units <= p.k && !random.one_in(4);
    Ints entries = whole ? sequence(0, static_cast<int32_t>(units) - 1) : random.permutation(units);
    entries.resize(p.k, -1);
    for (int32_t& entry : entries) entry = !whole && random.one_in(5) ? -1 : entry;
    p.selected.insert(p.selected.end(), entries.begin(), entries.end());
  }
}

constexpr int kSplitRowSeeds = 72;

/// The whole row is key and value. Its RoPE part starts at, before and after the edge of a vector and of a strip.
void draw_whole_rows(Random& random, int index, AttentionProblem& p) {
  constexpr std::pair<int, int> kParts[] = {{448, 64},  {448, 64}, {64, 64}, {29, 3}, {1, 16},
                                            {100, 130}, {70, 0},   {0, 8},   {520, 7}};
  constexpr int kCount = std::size(kParts);
  const auto [plain, rope] = kParts[index % kCount];
  p.dtype = index < 3 * kCount ? KvDtype::fp8_ds_v4 : kKvDtypes[index % 3];
  p.layout = {1, plain + rope, plain + rope, 0};
  p.value_rope_dim = rope;
  p.heads = index % 2 == 0 ? random.between(1, 2) : random.between(5, 13);
}

AttentionProblem draw_problem(int seed) {
  Random random(seed);
  AttentionProblem p;
  p.dtype = kKvDtypes[seed % 4];
  const int dim = random.pick({1, 7, 16, 33, 64, 65, 100});
  int rows = random.between(1, 12);
  if (seed >= kSplitRowSeeds) {
    draw_whole_rows(random, seed - kSplitRowSeeds, p);
    rows = 2;
  } else if (seed < 8) {
    // Few queries and many read their values in different ways.
    p.layout = KvLayout::latent(512, 64);
    p.heads = seed < 4 ? 7 : 2;
    rows = 2;
  } else if (seed / 4 % 2 == 0 || p.dtype == KvDtype::fp8_ds_mla) {
    if (p.dtype == KvDtype::fp8_ds_mla && seed % 3 == 0) p.dtype = KvDtype::fp8_ds_v4;
    p.layout = KvLayout::latent(dim + random.pick({0, 0, 128}), random.pick({0, 3, 16}));
    p.heads = random.pick({1, 5, 13, 128});
    if (p.heads == 128) rows = 2;
  } else {
    p.layout = KvLayout::grouped(random.between(1, 3), dim);
    p.heads = p.layout.kv_heads * random.between(1, 4);
  }
  const int longest = random.pick({5, 66, 135, 200});
  const int requests = random.between(1, 2);
  const bool causal = random.one_in(2);
  for (int row = 0; row < rows; ++row) {
    p.row_request.push_back(row * requests / rows);
    p.lengths.push_back(causal ? longest - (rows - 1 - row) : random.between(-1, longest));
  }
  for (int request = 0; request < requests; ++request) p.caches.push_back(random.normals(longest * p.layout.width()));
  p.queries = random.normals(rows * p.heads * p.layout.key_dim);
  p.scale = random.pick({1.0F, 1.0F, 40.0F}) / std::sqrt(static_cast<float>(p.layout.key_dim));
  if (seed % 3 != 0) {
    p.groups = random.pick<int64_t>({1, p.layout.kv_heads});
    p.unit = random.pick({1, 1, 4, 50});
    p.k = random.between(1, longest / static_cast<int>(p.unit) + 20);
    draw_selections(random, p);
  }
  return p;
}

/// The formula, in float64.
Output expected_output(const AttentionProblem& p) {
  const KvLayout& layout = p.layout;
  std::vector<std::vector<double>> caches;
  for (const Floats& cache : p.caches) {
    std::vector<double>& stored = caches.emplace_back();
    for (std::span rest(cache); !rest.empty(); rest = rest.subspan(layout.width())) {
      const std::vector<double> row = oracle::kv_row(p.dtype, rest.first(layout.width()), p.rope_dim()).values;
      stored.insert(stored.end(), row.begin(), row.end());
    }
  }
  Output output;
  for (int64_t i = 0; i < p.rows() * p.heads; ++i) {
    const int64_t kv_head = i % p.heads * layout.kv_heads / p.heads;
    const std::vector<double> query(&p.queries[i * layout.key_dim], &p.queries[i * layout.key_dim] + layout.key_dim);
    std::vector<double> sums(layout.value_dim);
    double mass = 0;
    for (const int32_t position : p.attended(i / p.heads, p.groups == 1 ? 0 : kv_head)) {
      const double* row = &caches[p.row_request[i / p.heads]][position * layout.width()];
      const double weight = std::exp(p.scale * oracle::dot(row + kv_head * layout.key_dim, query));
      mass += weight;
      const double* value = row + layout.value_offset + kv_head * layout.value_dim;
      for (double& sum : sums) sum += weight * *value++;
    }
    for (const double sum : sums) output.values.push_back(mass == 0 ? 0 : static_cast<float>(sum / mass));
    output.log_sum_exp.push_back(static_cast<float>(std::log(mass)));
  }
  return output;
}

testing::AssertionResult within(const Floats& actual, const Floats& expected, double tolerance) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= tolerance) continue;
    return testing::AssertionFailure() << "entry " << i << " is " << actual[i] << " instead of " << expected[i];
  }
  return testing::AssertionSuccess();
}

TEST_P(Attention, MatchesTheFormulaWithTheSameBitsHoweverItIsRun) {
  Context one = make_context(1);
  Context three = make_context(3);
  static std::vector<Output> expected;
  for (int seed = 0; seed < kSplitRowSeeds + 36; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    const AttentionProblem problem = draw_problem(seed);
    if (seed == std::ssize(expected)) expected.push_back(expected_output(problem));
    const Output whole = Paged(problem, 64).attend(one, problem.rows());
    // A logit's rounding error grows with its size.
    const double tolerance = 5e-6 * problem.scale * std::sqrt(problem.layout.key_dim);
    ASSERT_TRUE(within(whole.values, expected[seed].values, tolerance));
    ASSERT_TRUE(within(whole.log_sum_exp, expected[seed].log_sum_exp, tolerance));
    for (const auto& [page_size, batch] : {std::pair{1, 1}, {7, 5}}) {
      const Output other = Paged(problem, page_size).attend(three, batch);
      ASSERT_TRUE(same_bits(other.values, whole.values));
      ASSERT_TRUE(same_bits(other.log_sum_exp, whole.log_sum_exp));
    }
  }
}

/// In sizes that run in bf16, with queries that are bf16 already.
AttentionProblem draw_narrow_problem(int seed) {
  constexpr KvDtype kDtypes[] = {KvDtype::bf16, KvDtype::fp8, KvDtype::fp8_ds_mla, KvDtype::fp8_ds_v4};
  Random random(seed);
  AttentionProblem p = {.dtype = kDtypes[seed % 4], .layout = KvLayout::latent(seed < 8 ? 192 : 64, 64), .bf16 = true};
  if (seed >= 8 && seed % 4 < 2) p.layout = KvLayout::grouped(2, 64);
  if (seed >= 8 && p.dtype == KvDtype::fp8_ds_v4) {
    p.layout = {1, 128, 128, 0};
    p.value_rope_dim = 64;
  }
  p.heads = p.layout.kv_heads * (seed / 4 % 2 == 0 ? 1 : 7);
  const int longest = random.pick({3, 66, 135});
  p.row_request = Ints(4, 0);
  p.lengths = sequence(longest - 3, longest);
  p.caches = {random.normals(longest * p.layout.width())};
  p.queries = random.normals(4 * p.heads * p.layout.key_dim);
  for (float& value : p.queries) value = from_bf16(to_bf16(value));
  p.scale = 1 / std::sqrt(static_cast<float>(p.layout.key_dim));
  if (seed % 3 == 0) {
    p.k = random.between(1, longest);
    draw_selections(random, p);
  }
  return p;
}

TEST_P(Attention, InBf16ItIsCloseAndHasTheSameBitsHoweverItIsRun) {
  Context one = make_context(1);
  Context three = make_context(3);
  if (one.kernels().model->attend_bf16.block == nullptr) GTEST_SKIP() << "this path has no bf16 products";
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    AttentionProblem problem = draw_narrow_problem(seed);
    const Output expected = expected_output(problem);
    const Output whole = Paged(problem, 64).attend(one, problem.rows());
    // Weights that sum to 1 are each off by up to 2^-8, and values stay below 4. Only fp8_ds_mla's rows may be rounded.
    ASSERT_TRUE(within(whole.values, expected.values, 0x1p-6));
    ASSERT_TRUE(within(whole.log_sum_exp, expected.log_sum_exp, problem.dtype == KvDtype::fp8_ds_mla ? 0x1p-7 : 5e-6));
    for (const auto& [page_size, batch] : {std::pair{1, 1}, {7, 3}}) {
      ASSERT_TRUE(same_bits(Paged(problem, page_size).attend(three, batch).values, whole.values));
    }
    // Only the last row sees the last position.
    std::fill(problem.caches[0].end() - problem.layout.width(), problem.caches[0].end(), kNan);
    const Output spoiled = Paged(problem, 64).attend(one, problem.rows());
    const std::size_t earlier = whole.values.size() / 4 * 3;
    ASSERT_TRUE(same_bits(std::span(spoiled.values).first(earlier), std::span(whole.values).first(earlier)));
  }
}

TEST_P(Attention, AFewHeadsOverLongSelectionsMatchTheFormulaWithTheSameBits) {
  Context one = make_context(1);
  Context three = make_context(3);
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const int dim = seed % 3 == 2 ? 128 : 64;
    AttentionProblem p = {.dtype = KvDtype::bf16, .layout = KvLayout::grouped(seed < 3 ? 2 : 1, dim)};
    p.heads = p.layout.kv_heads * (seed + 1);
    p.k = 700;
    p.row_request = Ints(3, 0);
    p.lengths = {random.between(1, 20), 513, 800};
    p.caches = {random.normals(800 * p.layout.width())};
    p.queries = random.normals(3 * p.heads * dim);
    for (float& value : p.queries) value = from_bf16(to_bf16(value));
    p.scale = 1 / std::sqrt(static_cast<float>(dim));
    draw_selections(random, p);
    std::iota(p.selected.end() - p.k, p.selected.end(), 100);                       // a list without gaps
    if (seed % 2 == 0) std::reverse(p.selected.begin(), p.selected.begin() + p.k);  // one that starts with a long gap
    const Output expected = expected_output(p);
    for (const bool bf16 : {false, true}) {
      p.bf16 = bf16;
      const Output whole = Paged(p, 64).attend(one, p.rows());
      ASSERT_TRUE(within(whole.values, expected.values, bf16 ? 0x1p-6 : 5e-6));
      ASSERT_TRUE(within(whole.log_sum_exp, expected.log_sum_exp, 5e-6));
      ASSERT_TRUE(same_bits(Paged(p, 7).attend(three, 1).values, whole.values));
    }
  }
}

TEST_P(Attention, NothingSelectedGivesZeroAndMinusInfinity) {
  Context context = make_context();
  const AttentionProblem problem = {.layout = KvLayout::latent(2, 1),
                                    .k = 2,
                                    .caches = {Floats(9, 1)},
                                    .row_request = {0, 0},
                                    .lengths = {3, -1},
                                    .selected = Ints(4, -1),
                                    .queries = Floats(6, 1)};
  const Output output = Paged(problem, 4).attend(context, 2);
  EXPECT_TRUE(same_bits(output.values, Floats(4, 0)));
  EXPECT_EQ(output.log_sum_exp, Floats(2, -kInf));
}

TEST_P(Attention, ALaterRowsNanDoesNotReachAnEarlierRow) {
  Context context = make_context();
  for (const KvDtype dtype : kKvDtypes) {
    for (const float bad : {kNan, kInf}) {
      Random random(5);
      AttentionProblem problem = {
          .dtype = dtype,
          .layout = dtype >= KvDtype::fp8_ds_mla ? KvLayout::latent(8, 8) : KvLayout::grouped(1, 8),
          .caches = {random.normals(48)},
          .row_request = {0, 0, 0},
          .lengths = {1, 2, 3},
          .queries = random.normals(48)};
      const Output clean = Paged(problem, 4).attend(context, 3);
      std::fill_n(&problem.caches[0][32], 16, bad);
      const Output spoiled = Paged(problem, 4).attend(context, 3);
      EXPECT_TRUE(same_bits(std::span(spoiled.values).first(16), std::span(clean.values).first(16)));
      EXPECT_TRUE(std::isnan(spoiled.values[16])) << name_of(dtype);
    }
  }
}

TEST_P(Attention, FindsPagesPastFourGibibytes) {
  Context context = make_context();
  const KeyCache memory(4287, 1, 32, KeyDtype::fp32, 1002240);
  const KvCacheView cache = {memory.view().pages, KvDtype::fp32, 2};
  store_kv(cache, std::vector<int64_t>{2143, 4286}, Floats{0, 3, 0, 5}.data());
  const Ints pages = {4286, 2143};
  const float query = 1;
  const int32_t length = 2;
  float out = 0;
  sparse_attention(context, {.queries = &query,
                             .lengths = &length,
                             .rows = 1,
                             .heads = 1,
                             .cache = cache,
                             .layout = KvLayout::grouped(1, 1),
                             .table = {pages.data(), 1, 2},
                             .out = &out});
  EXPECT_EQ(out, 4);
  EXPECT_EQ(read_unaligned<float>(cache.pages.data + 4295600640, 1), 5);
}

TEST_P(Attention, BadInputIsNamed) {
  Context context = make_context();
  Bytes memory(256);
  Floats numbers(16);
  const Ints entries = {5, 9, 2};
  const auto fails = [&](FunctionRef<void(AttentionParams&)> spoil, std::initializer_list<std::string_view> words) {
    AttentionParams params = {.queries = numbers.data(),
                              .lengths = entries.data(),
                              .rows = 1,
                              .heads = 4,
                              .cache = {{raw(memory), 2, 4, 128}, KvDtype::bf16, 16},
                              .layout = KvLayout::grouped(2, 4),
                              .k = 1,
                              .out = numbers.data()};
    spoil(params);
    return fails_naming([&] { sparse_attention(context, params); }, words);
  };
  EXPECT_TRUE(fails([](auto& p) { p.rows = -1; }, {"rows is -1"}));
  EXPECT_TRUE(fails([](auto& p) { p.heads = 0; }, {"heads is 0"}));
  EXPECT_TRUE(fails([](auto& p) { p.heads = 3; }, {"3 heads", "2 KV heads"}));
  EXPECT_TRUE(fails([](auto& p) { p.groups = 4; }, {"4 selections", "(2)"}));
  EXPECT_TRUE(fails([](auto& p) { p.unit = 0; }, {"unit is 0"}));
  EXPECT_TRUE(fails([](auto& p) { p.k = -1; }, {"k is -1"}));
  EXPECT_TRUE(fails([](auto& p) { p.layout.key_dim = 0; }, {"key_dim is 0"}));
  EXPECT_TRUE(fails([](auto& p) { p.layout.value_offset = -4; }, {"value_offset is -4"}));
  EXPECT_TRUE(fails([](auto& p) { p.cache.width = 15; }, {"16 values", "have 15"}));
  EXPECT_TRUE(fails([](auto& p) { p.cache.dtype = KvDtype::fp32; }, {"stride is 128", "256"}));
  const auto as_mla = [](AttentionParams& p, const KvLayout& layout) {
    p.cache.dtype = KvDtype::fp8_ds_mla;
    p.layout = layout;
  };
  EXPECT_TRUE(fails([&](auto& p) { as_mla(p, KvLayout::grouped(1, 8)); }, {"fp8_ds_mla", "grouped"}));
  EXPECT_TRUE(fails([&](auto& p) { as_mla(p, KvLayout::latent(12, 4)); }, {"rope_dim 4", "rope_dim 0"}));
  EXPECT_TRUE(fails([&](auto& p) { as_mla(p, KvLayout::latent(12, 0)); }, {"rank 12", "width 16"}));
  const auto as_v4 = [](AttentionParams& p, const KvLayout& layout) {
    p.cache.dtype = KvDtype::fp8_ds_v4;
    p.layout = layout;
  };
  EXPECT_TRUE(fails([&](auto& p) { as_v4(p, KvLayout::grouped(1, 8)); }, {"fp8_ds_v4", "grouped"}));
  EXPECT_TRUE(fails([&](auto& p) { as_v4(p, {1, 12, 12, 0}); }, {"key_dim is 12", "width 16"}));
  EXPECT_TRUE(fails([](auto& p) { p.out = nullptr; }, {"out", "null"}));
  EXPECT_TRUE(fails([&](auto& p) { p.lengths = &entries[1]; }, {"length 9", "only 8"}));
  EXPECT_TRUE(fails([&](auto& p) { p.selected = entries.data(); }, {"entry 5", "length is 5"}));
  EXPECT_TRUE(fails([&](auto& p) { p.table = {entries.data(), 1, 3}; }, {"page 5", "2 pages"}));
}

}  // namespace
}  // namespace fulmen::test
