#include "fulmen/logits.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "formats/numbers.h"
#include "indexer/panel_logits.h"
#include "indexer/select_inputs.h"
#include "kernels/reference/select.h"
#include "kernels/table.h"

namespace fulmen {
namespace {

/// Rows share the packing of each panel of keys, while their packed queries still fit in L2.
constexpr int64_t kLogitQueryElements = 256 * 1024;
/// Keys that outweigh packing a query once more.
constexpr int64_t kLeastKeys = 2048;
constexpr int64_t kTasksPerThread = 4;

struct KeyRange {
  int64_t first;
  int64_t end;

  [[nodiscard]] int64_t size() const { return std::max<int64_t>(end - first, 0); }
  [[nodiscard]] KeyRange within(KeyRange other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
};

/// Where each row's visible keys go in the output.
class LogitRows {
 public:
  explicit LogitRows(const LogitsParams& params) : params_(params) {}

  [[nodiscard]] KeyRange visible(int64_t row) const {
    return {params_.starts == nullptr ? 0 : params_.starts[row], params_.inputs.lengths[row]};
  }

  [[nodiscard]] KeyRange visible_columns(int64_t row) const {
    const KeyRange keys = visible(row);
    return keys.size() == 0 ? KeyRange{0, 0} : KeyRange{column(row, keys.first), column(row, keys.end)};
  }

  void write(int64_t row, KeyRange keys, const float* logits) const {
    const int64_t offset = row * params_.columns + column(row, keys.first);
    if (params_.bf16) {
      std::transform(logits, logits + keys.size(), static_cast<uint16_t*>(params_.out) + offset, to_bf16);
    } else {
      std::copy_n(logits, keys.size(), static_cast<float*>(params_.out) + offset);
    }
  }

  /// Writes -inf to those of the columns that the row does not see.
  void mask(int64_t row, KeyRange columns) const {
    const KeyRange seen = visible_columns(row);
    for (const KeyRange hidden : {columns.within({0, seen.first}), columns.within({seen.end, params_.columns})}) {
      const int64_t offset = row * params_.columns + hidden.first;
      if (params_.bf16) {
        std::fill_n(static_cast<uint16_t*>(params_.out) + offset, hidden.size(), to_bf16(-kInfinity));
      } else {
        std::fill_n(static_cast<float*>(params_.out) + offset, hidden.size(), -kInfinity);
      }
    }
  }

 private:
  [[nodiscard]] int64_t column(int64_t row, int64_t key) const {
    return params_.from_start ? key - visible(row).first : key;
  }

  const LogitsParams& params_;
};

/// Neighbouring rows that read some of the same keys.
struct RowRun {
  int64_t first_row;
  int64_t end_row;
  int64_t longest_row;
  KeyRange keys;  ///< all that any of them sees
};

/// A task is one part of the keys of a block of rows. That grid needs no list of tasks.
class LogitTasks {
 public:
  LogitTasks(const LogitsParams& params, int threads)
      : inputs_(params.inputs),
        columns_(params.columns),
        out_(params),
        block_rows_(std::clamp<int64_t>(kLogitQueryElements / (inputs_.heads * inputs_.keys.dim), 1,
                                        std::min<int64_t>(PanelLogits::kMostRows, inputs_.rows))),
        blocks_(ceil_div(inputs_.rows, block_rows_)),
        parts_(threads == 1 ? 1 : ceil_div(kTasksPerThread * threads, blocks_)) {}

  [[nodiscard]] int64_t count() const { return blocks_ * parts_; }
  [[nodiscard]] int64_t block_rows() const { return block_rows_; }

  void run(int64_t task, PanelLogits& scorer) const {
    // In a causal chunk the last rows are the longest, so they start first.
    const int64_t first_row = (blocks_ - 1 - task / parts_) * block_rows_;
    const int64_t end_row = std::min(first_row + block_rows_, inputs_.rows);
    const int64_t part = task % parts_;
    for (int64_t row = first_row; row < end_row; ++row) {
      out_.mask(row, {columns_ * part / parts_, columns_ * (part + 1) / parts_});
    }
    // The runs' pieces are dealt to the parts in turn, so that short runs do not all go to the first.
    int64_t dealt = 0;
    for (int64_t row = first_row; row < end_row;) {
      const RowRun run = find_run(row, end_row);
      row = run.end_row;
      const int64_t piece_keys = round_up(std::max(ceil_div(run.keys.size(), parts_), kLeastKeys), kPanelKeys);
      const int64_t first = run.keys.first + (part + parts_ - dealt % parts_) % parts_ * piece_keys;
      const KeyRange piece = run.keys.within({first, first + piece_keys});
      if (piece.size() > 0) score(run, piece, scorer);
      dealt += ceil_div(run.keys.size(), piece_keys);
    }
  }

 private:
  [[nodiscard]] RowPages pages_of(int64_t row) const { return RowPages(inputs_.keys.pages, inputs_.table, row); }

  [[nodiscard]] RowRun find_run(int64_t first_row, int64_t end_row) const {
    RowRun run = {first_row, first_row + 1, first_row, out_.visible(first_row)};
    for (; run.end_row < end_row; ++run.end_row) {
      const KeyRange keys = out_.visible(run.end_row);
      const KeyRange common = keys.within(run.keys);
      if (common.size() == 0 || !pages_of(run.longest_row).shares_prefix(pages_of(run.end_row), common.end)) break;
      if (keys.end > run.keys.end) run.longest_row = run.end_row;
      run.keys = {std::min(keys.first, run.keys.first), std::max(keys.end, run.keys.end)};
    }
    return run;
  }

  void score(const RowRun& run, KeyRange piece, PanelLogits& scorer) const {
    PanelLogits::Logits logits{};
    scorer.start_rows(run.first_row);
    PanelWalk walk(inputs_.keys, pages_of(run.longest_row), piece.first, piece.end);
    do {
      scorer.start_panel();
      const int64_t first = walk.first();
      const KeyRange panel = {first, walk.end()};
      for (int64_t row = run.first_row; row < run.end_row; ++row) {
        const KeyRange keys = panel.within(out_.visible(row));
        if (keys.size() == 0) continue;
        scorer.score(row, walk, static_cast<int>(keys.first - first), static_cast<int>(keys.end - first), logits);
        out_.write(row, keys, &logits[keys.first - first]);
      }
    } while (walk.advance());
  }

  const SelectParams& inputs_;
  int64_t columns_;
  LogitRows out_;
  int64_t block_rows_;
  int64_t blocks_;
  int64_t parts_;
};

void reference_row(const LogitsParams& params, int64_t row) {
  constexpr int64_t kKeys = 1024;
  const LogitRows out(params);
  out.mask(row, {0, params.columns});
  std::array<int32_t, kKeys> positions{};
  std::array<double, kKeys> scores{};
  std::array<float, kKeys> logits{};
  const KeyRange visible = out.visible(row);
  for (int64_t first = visible.first; first < visible.end; first += kKeys) {
    const KeyRange keys = visible.within({first, first + kKeys});
    const std::span some = std::span(positions).first(keys.size());
    std::iota(some.begin(), some.end(), static_cast<int32_t>(first));
    reference::score_units(params.inputs, row, some, scores.data());
    std::ranges::transform(scores, logits.begin(), [](double score) { return static_cast<float>(score); });
    out.write(row, keys, logits.data());
  }
}

void validate(const LogitsParams& params) {
  const SelectParams& inputs = params.inputs;
  if (inputs.block_size != 0) fail("logits: block_size is ", inputs.block_size, "; use scores() for blocks");
  check_inputs("logits", inputs);
  if (params.starts != nullptr) check_starts("logits", params.starts, inputs.rows);
  check_range("logits: the number of columns", params.columns, 0, kMaxIndex);
  const LogitRows out(params);
  for (int64_t row = 0; row < inputs.rows; ++row) {
    if (const int64_t needed = out.visible_columns(row).end; needed > params.columns) {
      fail("logits: row ", row, " needs ", needed, " columns, but the output has ", params.columns, "; widen it");
    }
  }
  if (inputs.rows > 0 && params.columns > 0 && params.out == nullptr) fail("logits: the output must not be null");
}

}  // namespace

void logits(Context& context, const LogitsParams& params) {
  validate(params);
  if (params.inputs.rows == 0 || params.columns == 0) return;
  const SelectOps* ops = context.kernels().select;
  if (ops == nullptr) {
    context.executor().run(params.inputs.rows, [&](int64_t row, int /*worker*/) { reference_row(params, row); });
    return;
  }
  const LogitTasks tasks(params, context.threads());
  const int64_t worker_bytes = measure<PanelLogits>(*ops, params.inputs, tasks.block_rows());
  std::byte* scratch = context.scratch(checked_product("scratch memory", worker_bytes, context.threads()));
  context.executor().run(tasks.count(), [&](int64_t task, int worker) {
    Arena arena(scratch + worker * worker_bytes);
    PanelLogits scorer(arena, *ops, params.inputs, tasks.block_rows());
    tasks.run(task, scorer);
  });
}

}  // namespace fulmen
