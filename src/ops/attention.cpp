#include "fulmen/attention.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <span>
#include <utility>

#include "formats/kv_row.h"
#include "formats/page_walk.h"
#include "kernels/table.h"
#include "ops/attention_checks.h"
#include "ops/kv_walk.h"
#include "ops/scratch.h"

namespace fulmen {
namespace {

/// Queries in one task: enough to share the decoding of a block, few enough that their state stays in cache.
constexpr int64_t kMostQueries = 96;
constexpr int64_t kLeastQueries = 12;

/// Runs that are planned at once, on the stack.
constexpr std::size_t kBatchRuns = 2048;

/// One row, or several that attend to prefixes of the same positions.
struct Run {
  int32_t first_row;
  uint8_t rows;
  bool dense;  ///< its rows attend to every visible position
};
static_assert(kMostQueries <= UINT8_MAX);

/// Some heads of one KV head, for one run.
struct Task {
  int64_t first_row;
  int64_t rows;
  bool dense;
  int64_t first_head;
  int64_t heads;
};

const int32_t* selection_of(const AttentionParams& params, int64_t row, int64_t group) {
  return params.selected + (row * params.groups + group) * params.k;
}

int32_t visible_entries(const AttentionParams& params, int64_t row) {
  return static_cast<int32_t>(ceil_div(std::max(params.lengths[row], 0), params.unit));
}

void check_selections(const AttentionParams& params) {
  for (int64_t row = 0; params.selected != nullptr && row < params.rows; ++row) {
    const int32_t* entries = selection_of(params, row, 0);
    const int32_t* end = entries + params.groups * params.k;
    const int32_t last = visible_entries(params, row) - 1;
    int32_t beyond = 0;  // unlike a running maximum, this is quick in any CPU's baseline vectors
    for (const int32_t* entry = entries; entry != end; ++entry) beyond |= *entry > last ? -1 : 0;
    if (beyond != 0) {
      fail("attention: row ", row, " selects entry ", *std::max_element(entries, end), ", but its length is ",
           params.lengths[row]);
    }
  }
}

/// Whether a row's selection is simply every visible position in order.
bool attends_to_all(const AttentionParams& params, int64_t row) {
  if (params.selected == nullptr) return true;
  const int32_t units = visible_entries(params, row);
  bool all = units <= params.k;
  for (int64_t group = 0; all && group < params.groups; ++group) {
    const int32_t* entries = selection_of(params, row, group);
    int32_t differs = 0;
    for (int32_t i = 0; i < units; ++i) differs |= entries[i] ^ i;
    for (int64_t i = units; i < params.k; ++i) differs |= ~entries[i];
    all = differs == 0;
  }
  return all;
}

bool runs_in_bf16(const ModelOps& ops, const AttentionParams& params) {
  const KvDtype dtype = params.cache.dtype;
  const int64_t rope_dim = dtype == KvDtype::fp8_ds_mla || dtype == KvDtype::fp8_ds_v4 ? params.cache.rope_dim : 0;
  return params.allow_bf16 && ops.attend_bf16.block != nullptr && dtype != KvDtype::fp32 &&
         (params.layout.key_dim | params.layout.value_dim | rope_dim) % kNarrowAttentionStep == 0;
}

/// With more heads to a key, transposing it pays.
constexpr int64_t kMostGatheringHeads = 8;

bool can_gather(const AttentionParams& params) {
  const KvLayout& layout = params.layout;
  return params.cache.dtype == KvDtype::bf16 && params.unit == 1 &&
         params.heads / layout.kv_heads <= kMostGatheringHeads && layout.key_dim == layout.value_dim &&
         layout.key_dim % kNarrowAttentionStep == 0;
}

class Attention {
 public:
  Attention(Context& context, const AttentionParams& params)
      : context_(context),
        params_(params),
        bf16_(runs_in_bf16(*context.kernels().model, params)),
        ops_(bf16_ ? context.kernels().model->attend_bf16 : context.kernels().model->attend),
        gathers_(ops_.gathered != nullptr && can_gather(params)),
        group_heads_(params.heads / params.layout.kv_heads),
        task_queries_(std::clamp(ceil_div(params.rows * params.heads, context.threads()), kLeastQueries, kMostQueries)),
        task_heads_(ceil_div(group_heads_, ceil_div(group_heads_, task_queries_))) {}

  void run() const {
    std::array<Run, kBatchRuns> runs;  // NOLINT(*-member-init): only the first `count` are read
    std::size_t count = 0;
    for (int64_t row = 0; row < params_.rows; ++row) {
      const bool dense = attends_to_all(params_, row);
      if (dense && count > 0 && can_join(runs[count - 1], row)) {
        ++runs[count - 1].rows;
        continue;
      }
      if (count == kBatchRuns) run_batch({runs.data(), std::exchange(count, 0)});
      runs[count++] = {static_cast<int32_t>(row), 1, dense};
    }
    if (count > 0) run_batch({runs.data(), count});
  }

 private:
  [[nodiscard]] bool can_join(const Run& run, int64_t row) const {
    return run.dense && (run.rows + 1) * task_heads_ <= task_queries_ &&
           (params_.table.pages == nullptr ||
            RowPages::request_of(params_.table, row) == RowPages::request_of(params_.table, row - 1));
  }

  void run_batch(std::span<const Run> runs) const {
    const KvLayout& layout = params_.layout;
    const int64_t worker_bytes = measure<AttentionState>(task_queries_, layout.key_dim, layout.value_dim);
    std::byte* scratch = context_.scratch(worker_bytes * context_.threads());
    const int64_t parts = ceil_div(group_heads_, task_heads_);
    const int64_t count = layout.kv_heads * std::ssize(runs) * parts;
    context_.executor().run(count, [&](int64_t started, int worker) {
      // In a causal chunk the last rows are the longest, so they start first.
      const int64_t index = count - 1 - started;
      // KV head outermost: tasks that run together then read the same cache lines.
      const int64_t kv_head = index / parts / std::ssize(runs);
      const Run& run = runs[index / parts % runs.size()];
      const int64_t head = index % parts * task_heads_;
      Arena arena(scratch + worker * worker_bytes);
      AttentionState state(arena, task_queries_, layout.key_dim, layout.value_dim);
      attend({run.first_row, run.rows, run.dense, kv_head * group_heads_ + head,
              std::min(task_heads_, group_heads_ - head)},
             state);
    });
  }

  [[nodiscard]] int64_t query_number(const Task& task, int64_t index) const {
    return (task.first_row + index / task.heads) * params_.heads + task.first_head + index % task.heads;
  }

  void attend(const Task& task, AttentionState& state) const {
    state.count = static_cast<int>(task.rows * task.heads);
    for (int64_t i = 0; i < state.count; ++i) {
      const float* query = params_.queries + query_number(task, i) * state.key_dim;
      const float scale = params_.scale;
      const int64_t dim = state.key_dim;
      if (bf16_) {
        auto* codes = reinterpret_cast<std::byte*>(state.queries) + 2 * i * dim;
        for (int64_t d = 0; d < dim; ++d) write_unaligned(codes, d, to_bf16(query[d]));
      } else {
        std::transform(query, query + dim, state.queries + i * dim, [=](float x) { return x * scale; });
      }
    }
    state.logit_scale = params_.scale;
    std::fill_n(state.peak, state.count, -FLT_MAX);
    std::fill_n(state.mass, state.count, 0.0F);
    std::fill_n(state.sums, state.count * state.value_stride, 0.0F);
    visit_rows(task, state);
    for (int64_t i = 0; i < state.count; ++i) {
      const float mass = state.mass[i];
      const float inverse = mass == 0 ? 0 : 1 / mass;
      const float* sums = state.sums + i * state.value_stride;
      // Adding zero makes -0 positive: its sign could depend on the rows that share the task.
      std::transform(sums, sums + state.value_dim, params_.out + query_number(task, i) * state.value_dim,
                     [=](float x) { return x * inverse + 0.0F; });
      if (params_.log_sum_exp != nullptr) params_.log_sum_exp[query_number(task, i)] = state.peak[i] + std::log(mass);
      if (params_.max_logits != nullptr)
        params_.max_logits[query_number(task, i)] = mass == 0 ? -INFINITY : state.peak[i];
    }
  }

  void visit_rows(const Task& task, AttentionState& state) const {
    const int32_t* lengths = params_.lengths + task.first_row;
    const int64_t kv_head = task.first_head / group_heads_;
    KvWalk walk(params_, task.first_row, kv_head, *std::max_element(lengths, lengths + task.rows),
                task.dense ? nullptr : selection_of(params_, task.first_row, kv_head % params_.groups));
    if (!task.dense && gathers_) {
      GatheredRows rows;  // NOLINT(*-member-init): the walk fills it
      while (walk.fill(rows)) ops_.gathered(state, rows);
      return;
    }
    std::array<KvBlock, 2> blocks = {};
    KvBlock* block = blocks.data();
    KvBlock* next = block + 1;
    walk.fill(*block);
    for (int64_t done = 0; block->count > 0; done += kAttentionKeys, std::swap(block, next)) {
      walk.fill(*next);
      for (int64_t row = 0; row < task.rows; ++row) {
        const int64_t visible = task.dense ? std::clamp<int64_t>(lengths[row] - done, 0, block->count) : block->count;
        std::fill_n(state.visible + row * task.heads, task.heads, static_cast<int32_t>(visible));
      }
      ops_.block(state, *block, *next);
    }
  }

  Context& context_;
  const AttentionParams& params_;
  bool bf16_;
  const AttentionOps& ops_;
  bool gathers_;
  int64_t group_heads_;
  int64_t task_queries_;  ///< the most in one task
  int64_t task_heads_;
};

}  // namespace

int64_t attention_scratch_bytes(const KvLayout& layout, int threads) {
  check_range("attention: key_dim", layout.key_dim, 1, kMaxDim);
  check_range("attention: value_dim", layout.value_dim, 1, kMaxDim);
  return threads * measure<AttentionState>(kMostQueries, layout.key_dim, layout.value_dim);
}

void sparse_attention(Context& context, const AttentionParams& params) {
  check_attention_sizes(params);
  if (params.rows > 0 && (params.queries == nullptr || params.lengths == nullptr || params.out == nullptr)) {
    fail("attention: queries, lengths and out must not be null");
  }
  check_paging("attention", params.cache.pages, params.table, {params.lengths, static_cast<std::size_t>(params.rows)});
  check_selections(params);
  Attention(context, params).run();
}

void store_kv(const KvCacheView& cache, std::span<const int64_t> slots, const float* rows) {
  check_pool("store", cache.pages, row_bytes_of(cache));
  check_slots("store", cache.pages, slots);
  const RowPages pool(cache.pages);
  const KvFormat format = {cache.dtype, cache.width, cache.rope_dim};
  const KeyPageLayout layout = {format.bytes(), cache.pages.page_size};
  for (const int64_t slot : slots) {
    if (slot >= 0) {
      const auto place = pool.locate(slot);
      encode_kv_row(format, rows, layout.values(place), layout.scales(place));
    }
    rows += cache.width;
  }
}

}  // namespace fulmen
