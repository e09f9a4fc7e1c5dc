#pragma once

// From a row's position to its bytes. All offsets are 64-bit.

#include <bit>
#include <span>
#include <string_view>

#include "base/sizes.h"
#include "fulmen/dtype.h"
#include "fulmen/key_cache.h"
#include "fulmen/paging.h"

namespace fulmen {

/// One query row's view of a pool.
class RowPages {
 public:
  struct Place {
    std::byte* page;
    int64_t row;
  };

  /// Without a table, positions are slots.
  explicit RowPages(const Pages& pool, const PageTable& table = {}, int64_t row = 0)
      : pool_(pool), table_(table.pages == nullptr ? nullptr : table.pages + request_of(table, row) * table.width) {}

  static int64_t request_of(const PageTable& table, int64_t row) {
    if (table.row_request != nullptr) return table.row_request[row];
    return table.requests == 1 ? 0 : row;
  }

  [[nodiscard]] Place locate(int64_t position) const {
    const int64_t size = pool_.page_size;
    // Attention comes here for every selected row, where a division would show.
    const bool shifts = (size & (size - 1)) == 0;
    const int64_t index = shifts ? position >> std::countr_zero(static_cast<uint64_t>(size)) : position / size;
    const int64_t page = table_ == nullptr ? index : table_[index];
    return {pool_.data + page * pool_.stride, shifts ? position & (size - 1) : position - index * size};
  }

  /// Whether both rows find their first `length` positions in the same pages.
  [[nodiscard]] bool shares_prefix(const RowPages& other, int64_t length) const;

 private:
  Pages pool_;
  const int32_t* table_;
};

/// A key page holds every row's values, then every row's scales.
struct KeyPageLayout {
  KeyBytes bytes;
  int64_t page_size;
  std::byte* separate_scales = nullptr;  ///< as KeyCacheView::scales

  [[nodiscard]] std::byte* values(RowPages::Place place) const { return place.page + place.row * bytes.values; }
  [[nodiscard]] std::byte* scales(RowPages::Place place) const {
    return (separate_scales != nullptr ? separate_scales : place.page + page_size * bytes.values) +
           place.row * bytes.scales;
  }
};

inline KeyPageLayout layout_of(const KeyCacheView& keys) {
  return {key_bytes(keys.dtype, keys.dim), keys.pages.page_size, keys.scales};
}

void check_pool(std::string_view operation, const Pages& pool, int64_t row_bytes);
void check_keys(std::string_view operation, const KeyCacheView& keys);
void check_slots(std::string_view operation, const Pages& pool, std::span<const int64_t> slots);
/// Checks that every visible position of every row lies in the pool. `used_slots` is as in KeyCacheView.
void check_paging(std::string_view operation, const Pages& pool, const PageTable& table,
                  std::span<const int32_t> lengths, int64_t used_slots = -1);

}  // namespace fulmen
