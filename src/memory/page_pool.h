#pragma once

#include <vector>

#include "base/sizes.h"

namespace fulmen {

/// Hands out page numbers. Used pages go out before fresh ones, so untouched memory stays untouched.
class PagePool {
 public:
  explicit PagePool(int64_t pages) : total_(pages) {}

  [[nodiscard]] int64_t total() const { return total_; }
  [[nodiscard]] int64_t available() const { return total_ - fresh_ + std::ssize(returned_); }

  /// `count` is at most available().
  std::vector<int32_t> take(int64_t count) {
    std::vector<int32_t> pages(count);
    for (int32_t& page : pages) {
      page = returned_.empty() ? static_cast<int32_t>(fresh_++) : returned_.back();
      if (!returned_.empty()) returned_.pop_back();
    }
    return pages;
  }

  void give_back(std::vector<int32_t>& pages) {
    returned_.insert(returned_.end(), pages.rbegin(), pages.rend());
    pages.clear();
  }

 private:
  int64_t total_;
  int64_t fresh_ = 0;
  std::vector<int32_t> returned_;
};

}  // namespace fulmen
