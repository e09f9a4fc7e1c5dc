#pragma once

#include <cstddef>
#include <cstdint>

namespace fulmen {

/// A pool of equal pages in memory that the caller owns. Slot s is row s % page_size of page s / page_size.
struct Pages {
  std::byte* data = nullptr;
  std::int64_t count = 0;
  std::int64_t page_size = 0;  ///< rows in a page
  std::int64_t stride = 0;     ///< bytes from one page to the next
};

/// Says where each query row's positions lie. Entries past a row's length are never read.
struct PageTable {
  const std::int32_t* pages = nullptr;  ///< [requests, width]; null: position p is slot p
  std::int64_t requests = 1;
  std::int64_t width = 0;
  /// [rows]. Null: every row uses the only table, or row r uses table r.
  const std::int32_t* row_request = nullptr;
};

}  // namespace fulmen
