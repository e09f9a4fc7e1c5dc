#include "fulmen/select.h"

#include "indexer/key_scores.h"
#include "indexer/selection.h"
#include "kernels/reference/select.h"

namespace fulmen {
namespace {

/// Rows share the packing of each panel of keys, while their packed queries still fit in L2.
constexpr int64_t kMostRows = 16;
constexpr int64_t kQueryElements = 256 * 1024;
/// Multiply-adds that outweigh a task's fixed costs.
constexpr int64_t kLeastWork = int64_t{8} << 20;

void validate(const SelectParams& params) {
  check_range("select: k", params.k, 1, kMaxIndex);
  check_range("select: the number of heads", params.heads, 1, kMaxHeads);
  check_range("select: the number of rows", params.rows, 0, kMaxIndex);
  check_range("select: block_size", params.block_size, 0, kMaxIndex);
  check_range("select: keep_first", params.keep_first, 0, params.k);
  check_range("select: keep_last (which shares k with keep_first)", params.keep_last, 0, params.k - params.keep_first);
  check_pool("select", params.keys.pages, key_bytes(params.keys.dtype, params.keys.dim).total());
  if (params.rows > 0 && (params.queries == nullptr || params.lengths == nullptr || params.selected == nullptr ||
                          (params.weights == nullptr && params.block_size == 0))) {
    fail("select: queries, weights, lengths and selected must not be null");
  }
  check_paging("select", params.keys.pages, params.table, {params.lengths, static_cast<std::size_t>(params.rows)},
               params.keys.used_slots);
}

}  // namespace

SelectStats select(Context& context, const SelectParams& params) {
  validate(params);
  if (context.kernels().select == nullptr) {
    return select_by_rows(context, params.rows, [&](int64_t row) { return reference::select_row(params, row); });
  }
  const int64_t unit = std::max<int64_t>(params.block_size, 1);
  const int64_t elements = params.heads * params.keys.dim;
  SelectionShape shape = {.units = std::vector<int32_t>(params.rows),
                          .groups = params.groups(),
                          .k = params.k,
                          .keep_first = params.keep_first,
                          .keep_last = params.keep_last,
                          .selected = params.selected,
                          .most_rows = std::clamp<int64_t>(kQueryElements / elements, 1, kMostRows),
                          .least_units = ceil_div(std::clamp<int64_t>(kLeastWork / elements, 256, 1024), unit)};
  for (int64_t row = 0; row < params.rows; ++row) {
    shape.units[row] = static_cast<int32_t>(ceil_div(std::max(params.lengths[row], 0), unit));
  }
  const auto same_keys = [&](int64_t a, int64_t b) {
    const RowPages first(params.keys.pages, params.table, a);
    const RowPages second(params.keys.pages, params.table, b);
    return first.shares_prefix(second, std::min(params.lengths[a], params.lengths[b]));
  };
  return Selection<KeyScores, SelectParams>(context, params, shape, same_keys).run();
}

}  // namespace fulmen
