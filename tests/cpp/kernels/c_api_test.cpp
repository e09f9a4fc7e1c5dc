// The shared library, through fulmen.h alone.

#include <cmath>
#include <cstddef>
#include <memory>
#include <thread>

#include "allocations.h"
#include "fulmen/fulmen.h"
#include "oracle.h"
#include "support.h"

namespace fulmen::test {
namespace {

using Handle = std::unique_ptr<fulmen_context, decltype(&fulmen_context_destroy)>;

constexpr int64_t kHeads = 2;
constexpr int64_t kPageSize = 16;

testing::AssertionResult gives(fulmen_status actual, fulmen_status expected, std::string_view words = {}) {
  const std::string_view message = fulmen_last_error();
  if (actual == expected && message.find(words) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fulmen_status_name(actual) << ", " << message;
}

void check(fulmen_status status) {
  if (status != FULMEN_OK) throw std::runtime_error(fulmen_last_error());
}

Handle open(int64_t threads, fulmen_parallel_for parallel_for = nullptr, void* user = nullptr) {
  static const std::string isa(available_isas().front());
  const fulmen_context_options options = {sizeof options, threads, isa.c_str(), parallel_for, user};
  fulmen_context* context = nullptr;
  check(fulmen_context_create(&options, &context));
  return {context, fulmen_context_destroy};
}

/// Two requests in shuffled pages, and every call on them. It points into itself.
struct Layer {
  struct Shape {
    int64_t rows = 5;
    int keys = 150;
    int64_t k = 8;
    int64_t block_size = 0;
    std::pair<int64_t, KeyDtype> key_dtype = {FULMEN_KEY_FP8, KeyDtype::fp8};
    std::pair<int64_t, KvDtype> kv_dtype = {FULMEN_KV_BF16, KvDtype::bf16};
  };

  Layer(fulmen_context* handle, Shape sizes) : context(handle), shape(std::move(sizes)) {
    Random random(7);
    const int64_t width = ceil_div(shape.keys, kPageSize);
    const int64_t slot_count = 2 * width * kPageSize;
    const int64_t rows = shape.rows;
    const int64_t groups = shape.block_size > 0 ? kHeads : 1;
    const int64_t columns = ceil_div(shape.keys, std::max<int64_t>(shape.block_size, 1));
    pages = random.permutation(2 * width);
    values = random.normals(slot_count * kDim);
    queries = random.normals(rows * kHeads * kDim);
    weights = random.normals(rows * kHeads);
    for (int64_t slot = 0; slot < slot_count; ++slot) slots.push_back(slot);
    for (int64_t row = 0; row < rows; ++row) {
      lengths.push_back(row == 0 ? shape.keys : random.between(1, shape.keys));
      requests.push_back(random.between(0, 1));
    }
    selected.assign(rows * groups * shape.k, -7);
    ranked.resize(rows * shape.k);
    all_scores.resize(rows * groups * columns);
    log_sum_exp.resize(rows * kHeads);

    keys = {sizeof keys, nullptr, 2 * width, kPageSize, 0, shape.key_dtype.first, kDim};
    kv = {sizeof kv, nullptr, 2 * width, kPageSize, 0, shape.kv_dtype.first, kDim, 8};
    int64_t bytes = 0;
    check(fulmen_key_cache_bytes(&keys, &bytes));
    key_memory.resize(bytes);
    keys.data = key_memory.data();
    check(fulmen_kv_cache_bytes(&kv, &bytes));
    kv_memory.resize(bytes);
    kv.data = kv_memory.data();
    table = {sizeof table, pages.data(), 2, width, requests.data()};
    store_keys = {sizeof store_keys, &keys, values.data(), slots.data(), slot_count};
    store_kv = {sizeof store_kv, &kv, values.data(), slots.data(), slot_count};
    // Fields are given by position, so these also pin their order.
    select = {sizeof select,   queries.data(), weights.data(),   lengths.data(), rows, kHeads,
              &keys,           &table,         shape.block_size, shape.k,        1,    2,
              selected.data(), &nan_scores};
    scores = {sizeof scores, queries.data(),   weights.data(), lengths.data(),   rows, kHeads, &keys,
              &table,        shape.block_size, columns,        all_scores.data()};
    top_k = {sizeof top_k, all_scores.data(), nullptr,    rows, columns, groups > 1 ? groups * columns : 0,
             shape.k,      ranked.data(),     &nan_scores};
    // Latent rows of 24 + 8 values, or two KV heads with a selection each.
    const int64_t key_dim = groups > 1 ? 8 : kDim;
    const int64_t value_dim = groups > 1 ? 8 : 24;
    out.resize(rows * kHeads * value_dim);
    attention = {sizeof attention,
                 queries.data(),
                 lengths.data(),
                 rows,
                 kHeads,
                 &kv,
                 &table,
                 groups > 1 ? groups : 0,
                 key_dim,
                 value_dim,
                 groups > 1 ? 16 : 0,
                 selected.data(),
                 shape.k,
                 groups > 1 ? groups : 0,
                 shape.block_size,
                 0.25,
                 out.data(),
                 log_sum_exp.data()};

    check(fulmen_select_scratch(context, &select, &select.scratch_bytes, &least_bytes));
    check(fulmen_scores_scratch(context, &scores, &scores.scratch_bytes));
    check(fulmen_top_k_scratch(context, &top_k, &top_k.scratch_bytes));
    check(fulmen_sparse_attention_scratch(context, &attention, &attention.scratch_bytes));
    lend(select);
    lend(scores);
    lend(top_k);
    lend(attention);
  }

  /// Exactly the bytes asked for, unaligned and full of NaN.
  template <class Params>
  void lend(Params& params) {
    params.scratch = scratch.emplace_back(params.scratch_bytes + 1, 0xFF).data() + 1;
  }

  void run() {
    check(fulmen_store_keys(context, &store_keys));
    check(fulmen_store_kv(context, &store_kv));
    check(fulmen_select(context, &select));
    check(fulmen_scores(context, &scores));
    check(fulmen_top_k(context, &top_k));
    check(fulmen_sparse_attention(context, &attention));
  }

  SelectParams for_oracle() {
    const Pages pool = {raw(key_memory), keys.pages, kPageSize, std::ssize(key_memory) / keys.pages};
    return {queries.data(),
            weights.data(),
            lengths.data(),
            shape.rows,
            kHeads,
            {pool, shape.key_dtype.second, kDim},
            {pages.data(), 2, table.width, requests.data()},
            shape.k,
            shape.block_size,
            1,
            2};
  }

  fulmen_context* context;
  Shape shape;
  Ints pages, lengths, requests, selected, ranked;
  Floats values, queries, weights, all_scores, out, log_sum_exp;
  std::vector<int64_t> slots;
  Bytes key_memory, kv_memory;
  std::vector<Bytes> scratch;
  int64_t nan_scores = -1;
  int64_t least_bytes = 0;
  fulmen_key_cache keys{};
  fulmen_kv_cache kv{};
  fulmen_page_table table{};
  fulmen_store_keys_params store_keys{};
  fulmen_store_kv_params store_kv{};
  fulmen_select_params select{};
  fulmen_scores_params scores{};
  fulmen_top_k_params top_k{};
  fulmen_sparse_attention_params attention{};
};

const float* stored_row(Layer& layer, int64_t row, int64_t position) {
  const SelectParams inputs = layer.for_oracle();
  return &layer.values[oracle::slot_of(inputs.keys.pages, inputs.table, row, position) * kDim];
}

void expect_defined_scores(Layer& layer) {
  const KeyDtype dtype = layer.shape.key_dtype.second;
  Floats expected(layer.all_scores.size(), -kInf);
  for (int64_t row = 0; row < layer.shape.rows; ++row) {
    const auto query = oracle::quantised(dtype, &layer.queries[row * kHeads * kDim], kHeads, kDim);
    for (int64_t position = 0; position < layer.lengths[row]; ++position) {
      const auto key = oracle::quantised(dtype, stored_row(layer, row, position), 1, kDim);
      expected[row * layer.scores.columns + position] =
          static_cast<float>(oracle::score(query, &layer.weights[row * kHeads], key));
    }
  }
  EXPECT_TRUE(same_bits(layer.all_scores, expected));
}

void expect_top_k(const Layer& layer) {
  oracle::Selected best;
  for (int64_t row = 0; row < layer.shape.rows; ++row) {
    const float* first = &layer.all_scores[row * layer.all_scores.size() / layer.shape.rows];
    oracle::choose(std::vector<double>(first, first + layer.scores.columns), layer.shape.k, 0, 0, best);
  }
  EXPECT_TRUE(same_positions(layer.ranked, best.positions));
}

void expect_attention(Layer& layer) {
  const fulmen_sparse_attention_params& call = layer.attention;
  const int64_t unit = std::max<int64_t>(call.unit, 1);
  for (int64_t query = 0; query < call.rows * kHeads; ++query) {
    const int64_t row = query / kHeads;
    const int64_t kv_head = call.groups > 1 ? query % kHeads : 0;
    const int32_t* entries = &layer.selected[(call.groups > 1 ? query : row) * call.k];
    double mass = 0;
    std::vector<double> sums(call.value_dim);
    for (int64_t position = 0; position < layer.lengths[row]; ++position) {
      if (std::count(entries, entries + call.k, position / unit) == 0) continue;
      const auto kv = oracle::kv_row(layer.shape.kv_dtype.second, {stored_row(layer, row, position), kDim}, 8).values;
      double logit = 0;
      for (int d = 0; d < call.key_dim; ++d) logit += call.queries[query * call.key_dim + d] * kv[kv_head * 8 + d];
      const double weight = std::exp(call.scale * logit);
      mass += weight;
      for (int d = 0; d < call.value_dim; ++d) sums[d] += weight * kv[call.value_offset + kv_head * 8 + d];
    }
    ASSERT_NEAR(layer.log_sum_exp[query], std::log(mass), 1e-4);
    for (int d = 0; d < call.value_dim; ++d) ASSERT_NEAR(layer.out[query * call.value_dim + d], sums[d] / mass, 1e-4);
  }
}

void expect_oracles_answers(Layer& layer) {
  EXPECT_TRUE(same_positions(layer.selected, oracle::select(layer.for_oracle()).positions));
  if (layer.shape.block_size == 0) expect_defined_scores(layer);
  expect_top_k(layer);
  expect_attention(layer);
}

TEST(CApi, AgreesWithTheOracleInEveryDtype) {
  const Handle context = open(3);
  for (const Layer::Shape& shape : std::initializer_list<Layer::Shape>{
           {},
           {.key_dtype = {FULMEN_KEY_MXFP4, KeyDtype::mxfp4}, .kv_dtype = {FULMEN_KV_FP32, KvDtype::fp32}},
           {.key_dtype = {FULMEN_KEY_INT8, KeyDtype::int8}},
           {.key_dtype = {FULMEN_KEY_NVFP4, KeyDtype::nvfp4}, .kv_dtype = {FULMEN_KV_FP8, KvDtype::fp8}},
           {.key_dtype = {FULMEN_KEY_BF16, KeyDtype::bf16}, .kv_dtype = {FULMEN_KV_FP8_DS_MLA, KvDtype::fp8_ds_mla}},
           {.key_dtype = {FULMEN_KEY_FP32, KeyDtype::fp32}, .kv_dtype = {FULMEN_KV_FP8_DS_V4, KvDtype::fp8_ds_v4}},
           {.block_size = 4, .key_dtype = {FULMEN_KEY_FP8_UNSCALED, KeyDtype::fp8_unscaled}}}) {
    SCOPED_TRACE(name_of(shape.key_dtype.second));
    Layer layer(context.get(), shape);
    layer.run();
    expect_oracles_answers(layer);
    EXPECT_EQ(layer.nan_scores, 0);
  }
}

TEST(CApi, CountsNanScores) {
  const Handle context = open(1);
  Layer layer(context.get(), {.rows = 1});
  layer.weights[0] = std::nanf("");
  layer.run();
  EXPECT_EQ(layer.nan_scores, 150);
  check(fulmen_select(context.get(), &layer.select));
  EXPECT_EQ(layer.nan_scores, 150 - 3) << "the kept positions have no score";
}

void backwards(void* calls, int64_t count, fulmen_task task, void* job) {
  ++*static_cast<int*>(calls);
  for (int64_t index = count - 1; index >= 0; --index) task(job, index, index % 3);
}

TEST(CApi, EvenAContextsFirstCallsAllocateNothing) {
  if (!can_count_allocations()) GTEST_SKIP();
  EXPECT_GT(count_allocations([] { fulmen_select(nullptr, nullptr); }), 0) << "the library's allocations are not seen";
  int calls = 0;
  // The last two take several batches, and split one row's keys.
  for (const Layer::Shape& shape : std::initializer_list<Layer::Shape>{
           {}, {.block_size = 4}, {.rows = 3500, .keys = 12, .k = 4}, {.rows = 1, .keys = 70000}}) {
    for (const Handle& context : {open(1), open(3), open(3, backwards, &calls)}) {
      Layer layer(context.get(), shape);
      EXPECT_EQ(count_allocations([&] { layer.run(); }), 0) << shape.rows << " rows";
    }
  }
  EXPECT_GT(calls, 0);
}

TEST(CApi, RunsOnTheCallersThreads) {
  const fulmen_parallel_for on_new_threads = [](void* calls, int64_t count, fulmen_task task, void* job) {
    ++*static_cast<int*>(calls);
    std::vector<std::thread> threads;
    threads.reserve(3);
    for (int worker = 0; worker < 3; ++worker) {
      threads.emplace_back([=] {
        for (int64_t index = worker; index < count; index += 3) task(job, index, worker);
      });
    }
    for (std::thread& thread : threads) thread.join();
  };
  int calls = 0;
  const Handle context = open(3, on_new_threads, &calls);
  Layer layer(context.get(), {.rows = 20});
  layer.run();
  expect_oracles_answers(layer);
  EXPECT_EQ(calls, 4);
}

TEST(CApi, ReportsABrokenParallelFor) {
  const auto select_on = [](fulmen_parallel_for parallel_for) {
    const Handle context = open(2, parallel_for);
    const Layer layer(context.get(), {});
    return fulmen_select(context.get(), &layer.select);
  };
  EXPECT_TRUE(gives(select_on([](void*, int64_t, fulmen_task task, void* job) { task(job, 0, 0); }),
                    FULMEN_BAD_PARALLEL_FOR, "returned after 1 of"));
  EXPECT_TRUE(gives(select_on([](void*, int64_t, fulmen_task task, void* job) { task(job, 0, 2); }),
                    FULMEN_BAD_PARALLEL_FOR, "worker 2"));
  EXPECT_TRUE(gives(select_on([](void*, int64_t, fulmen_task, void*) { throw std::logic_error("no pool"); }),
                    FULMEN_INTERNAL_ERROR, "no pool"));
  EXPECT_TRUE(
      gives(select_on([](void*, int64_t, fulmen_task, void*) { throw std::bad_alloc(); }), FULMEN_OUT_OF_MEMORY));
}

TEST(CApi, RefusesAContextThatIsInACall) {
  Layer* running = nullptr;
  const fulmen_parallel_for reenter = [](void* user, int64_t count, fulmen_task task, void* job) {
    const Layer& layer = **static_cast<Layer**>(user);
    for (int64_t index = 0; index < count; ++index) {
      EXPECT_TRUE(gives(fulmen_top_k(layer.context, &layer.top_k), FULMEN_BUSY, "another call"));
      task(job, index, 0);
    }
  };
  const Handle context = open(2, reenter, static_cast<void*>(&running));
  Layer layer(context.get(), {});
  running = &layer;
  layer.run();
  expect_oracles_answers(layer);
}

TEST(CApi, SelectsAlikeInTheLeastScratchAndRefusesLess) {
  const Handle context = open(3);
  Layer layer(context.get(), {.rows = 200});
  ASSERT_LT(layer.least_bytes, layer.select.scratch_bytes / 3);
  layer.select.scratch_bytes = layer.least_bytes;
  layer.lend(layer.select);
  layer.run();
  expect_oracles_answers(layer);
  const auto refuses_less = [&](auto call, auto params) {
    const std::string needed = std::to_string(params.scratch_bytes--);
    EXPECT_TRUE(gives(call(context.get(), &params), FULMEN_SCRATCH_TOO_SMALL, "needs " + needed + " bytes"));
    params.scratch = nullptr;
    ++params.scratch_bytes;
    EXPECT_TRUE(gives(call(context.get(), &params), FULMEN_SCRATCH_TOO_SMALL, "scratch is null"));
  };
  refuses_less(fulmen_select, layer.select);
  refuses_less(fulmen_scores, layer.scores);
  refuses_less(fulmen_top_k, layer.top_k);
  refuses_less(fulmen_sparse_attention, layer.attention);
}

TEST(CApi, NamesBadInputAndWritesNothing) {
  const Handle handle = open(2);
  fulmen_context* const context = handle.get();
  const auto refuses = [&](auto call, auto member, std::string_view words, void (*spoil)(Layer&)) {
    Layer layer(context, {});
    spoil(layer);
    EXPECT_TRUE(gives(call(context, &(layer.*member)), FULMEN_INVALID_ARGUMENT, words));
    EXPECT_EQ(layer.selected, Ints(layer.selected.size(), -7));
    EXPECT_EQ(layer.key_memory, Bytes(layer.key_memory.size()));
    EXPECT_TRUE(gives(call(nullptr, &(layer.*member)), FULMEN_INVALID_ARGUMENT, "context must not be null"));
    EXPECT_TRUE(gives(call(context, nullptr), FULMEN_INVALID_ARGUMENT, "params must not be null"));
  };
  refuses(fulmen_select, &Layer::select, "fulmen_select: select: k is 0", [](Layer& l) { l.select.k = 0; });
  refuses(fulmen_select, &Layer::select, "keys must not be null", [](Layer& l) { l.select.keys = nullptr; });
  refuses(fulmen_select, &Layer::select, "FULMEN_KEY_", [](Layer& l) { l.keys.dtype = FULMEN_KV_FP8; });
  refuses(fulmen_select, &Layer::select, "table->struct_size is 0", [](Layer& l) { l.table.struct_size = 0; });
  refuses(fulmen_select, &Layer::select, "pages is null", [](Layer& l) { l.table.pages = nullptr; });
  refuses(fulmen_select, &Layer::select, "row 4 has length 999", [](Layer& l) { l.lengths[4] = 999; });
  refuses(fulmen_scores, &Layer::scores, "columns is 3", [](Layer& l) { l.scores.columns = 3; });
  refuses(fulmen_top_k, &Layer::top_k, "rows is -1", [](Layer& l) { l.top_k.rows = -1; });
  refuses(fulmen_store_keys, &Layer::store_keys, "slot 9999", [](Layer& l) { l.slots.back() = 9999; });
  refuses(fulmen_store_keys, &Layer::store_keys, "must not be null", [](Layer& l) { l.store_keys.values = nullptr; });
  refuses(fulmen_store_kv, &Layer::store_kv, "FULMEN_KV_", [](Layer& l) { l.kv.dtype = 0; });
  refuses(fulmen_store_kv, &Layer::store_kv, "stride is 10", [](Layer& l) { l.kv.page_stride = 10; });
  refuses(fulmen_sparse_attention, &Layer::attention, "scale is 0", [](Layer& l) { l.attention.scale = 0; });
  refuses(fulmen_sparse_attention, &Layer::attention, "k is 0", [](Layer& l) { l.attention.k = 0; });
  refuses(fulmen_sparse_attention, &Layer::attention, "is null", [](Layer& l) { l.attention.selected = nullptr; });
  std::thread([] { EXPECT_STREQ(fulmen_last_error(), ""); }).join();
}

TEST(CApi, CreatesAContextOrSaysWhyNot) {
  fulmen_context* context = nullptr;
  check(fulmen_context_create(nullptr, &context));
  const Handle owner(context, fulmen_context_destroy);
  EXPECT_EQ(fulmen_context_threads(context), Context().threads());
  EXPECT_EQ(fulmen_context_isa(context), Context().isa());
  const auto create = [&](fulmen_context_options options) {
    options.struct_size = sizeof options;
    return fulmen_context_create(&options, &context);
  };
  EXPECT_TRUE(gives(create({.isa = "sse9"}), FULMEN_INVALID_ARGUMENT, "'sse9'"));
  EXPECT_EQ(context, nullptr);
  EXPECT_TRUE(gives(create({.threads = int64_t{1} << 32}), FULMEN_INVALID_ARGUMENT, "is 4294967296"));
  EXPECT_TRUE(gives(create({.parallel_for = backwards}), FULMEN_INVALID_ARGUMENT, "required with parallel_for"));
}

TEST(CApi, TakesANewerStructUnlessItUsesANewField) {
  const Handle context = open(1);
  Layer layer(context.get(), {});
  check(fulmen_store_keys(context.get(), &layer.store_keys));
  struct {
    fulmen_select_params known;
    int64_t added;
  } newer = {layer.select, 256};
  newer.known.struct_size = sizeof newer;
  EXPECT_TRUE(gives(fulmen_select(context.get(), &newer.known), FULMEN_UNSUPPORTED, "offset 128"));
  newer.added = 0;
  check(fulmen_select(context.get(), &newer.known));
  EXPECT_TRUE(same_positions(layer.selected, oracle::select(layer.for_oracle()).positions));
  newer.known.struct_size = 120;
  EXPECT_TRUE(gives(fulmen_select(context.get(), &newer.known), FULMEN_INVALID_ARGUMENT, "struct_size is 120"));
}

// Programs built on ABI 1.0 hold these numbers. A struct may grow only after the field named here.
TEST(CApi, KeepsTheLayoutOfItsFirstVersion) {
  EXPECT_EQ(fulmen_abi_version() / 1000, 1);
  EXPECT_EQ(offsetof(fulmen_context_options, user), 32);
  EXPECT_EQ(offsetof(fulmen_key_cache, dim), 48);
  EXPECT_EQ(offsetof(fulmen_kv_cache, rope_dim), 56);
  EXPECT_EQ(offsetof(fulmen_page_table, row_request), 32);
  EXPECT_EQ(offsetof(fulmen_store_keys_params, rows), 32);
  EXPECT_EQ(offsetof(fulmen_store_kv_params, rows), 32);
  EXPECT_EQ(offsetof(fulmen_select_params, scratch_bytes), 120);
  EXPECT_EQ(offsetof(fulmen_top_k_params, scratch_bytes), 80);
  EXPECT_EQ(offsetof(fulmen_scores_params, scratch_bytes), 96);
  EXPECT_EQ(offsetof(fulmen_sparse_attention_params, scratch_bytes), 152);
  EXPECT_EQ((Ints{FULMEN_OK, FULMEN_INVALID_ARGUMENT, FULMEN_SCRATCH_TOO_SMALL, FULMEN_UNSUPPORTED, FULMEN_BUSY,
                  FULMEN_BAD_PARALLEL_FOR, FULMEN_OUT_OF_MEMORY, FULMEN_INTERNAL_ERROR}),
            sequence(0, 7));
  EXPECT_EQ((Ints{FULMEN_KEY_FP8, FULMEN_KEY_MXFP4, FULMEN_KEY_NVFP4, FULMEN_KEY_FP8_UNSCALED, FULMEN_KEY_BF16,
                  FULMEN_KEY_FP32, FULMEN_KEY_INT8}),
            sequence(1, 7));
  EXPECT_EQ((Ints{FULMEN_KV_BF16, FULMEN_KV_FP32, FULMEN_KV_FP8, FULMEN_KV_FP8_DS_MLA, FULMEN_KV_FP8_DS_V4}),
            sequence(101, 105));
}

}  // namespace
}  // namespace fulmen::test
