#pragma once

#include <algorithm>
#include <vector>

#include "base/sizes.h"
#include "fulmen/chunks.h"

namespace fulmen {

/// Asks for a request's state as it stands after `length` tokens to be left in a slot.
struct StateCopy {
  int64_t length;
  int32_t slot;
};

/// One request's rows in a pass.
struct BatchRequest {
  RowRange rows;
  int64_t first_position;
  int32_t slot;  ///< holds its state before those rows, and is to hold it after them
  std::vector<StateCopy> copies;
};

/// The tokens of one forward pass, from any number of requests, in the host's memory.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;  ///< [requests, table_width]
  std::vector<BatchRequest> requests;
  std::vector<int32_t> logit_rows;  ///< ascending
  int64_t table_width = 0;

  [[nodiscard]] int64_t rows() const { return std::ssize(tokens); }
  [[nodiscard]] int64_t longest_context() const {
    int64_t longest = 0;
    for (const BatchRequest& each : requests) longest = std::max(longest, each.first_position + each.rows.count);
    return longest;
  }
};

}  // namespace fulmen
