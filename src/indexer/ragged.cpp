#include "fulmen/ragged.h"

#include <array>

#include "formats/page_walk.h"
#include "indexer/select_inputs.h"

namespace fulmen {
namespace {

/// Rows in one call of select. Their lengths live on the stack.
constexpr int64_t kRowsInCall = 4096;

KeyCacheView keys_from(const KeyCacheView& keys, int64_t start) {
  const int64_t count = keys.pages.count * keys.pages.page_size - start;
  if (count <= 0) return flat_keys(keys.dtype, keys.dim, 0, nullptr, nullptr);
  const KeyPageLayout layout = layout_of(keys);
  const RowPages::Place first = {keys.pages.data, start};
  return flat_keys(keys.dtype, keys.dim, count, layout.values(first), layout.scales(first));
}

}  // namespace

SelectStats select_ragged(Context& context, const SelectParams& params, const int32_t* starts) {
  if (params.keys.pages.count > 1 || params.table.pages != nullptr) {
    fail("select: ragged keys have no pages and no page table; make their view with flat_keys");
  }
  check_inputs("select", params);
  if (params.rows > 0 && starts == nullptr) fail("select: starts must not be null");
  check_starts("select", starts, params.rows);
  SelectStats total;
  std::array<int32_t, kRowsInCall> lengths{};
  for (int64_t first = 0, rows = 0; first < params.rows; first += rows) {
    const int32_t start = starts[first];
    for (rows = 0; rows < std::min(kRowsInCall, params.rows - first) && starts[first + rows] == start; ++rows) {
      lengths[rows] = std::max(params.lengths[first + rows], start) - start;
    }
    SelectParams request = params.slice({first, rows});
    request.keys = keys_from(params.keys, start);
    request.lengths = lengths.data();
    const SelectStats stats = select(context, request);
    total.nan_scores += stats.nan_scores;
    total.rescored += stats.rescored;
  }
  return total;
}

}  // namespace fulmen
