#pragma once

#include <cstddef>
#include <type_traits>

#include "base/sanitizer.h"
#include "base/sizes.h"

namespace fulmen {

/// Cuts cache-line aligned arrays from one block. Without a block it only adds up their sizes, so the code that
/// lays scratch out is also the code that measures it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* block) : block_(block) {}

  template <class T>
  T* take(int64_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    const int64_t offset = used_;
    const int64_t bytes = checked_product("scratch memory", count, sizeof(T));
    used_ += round_up(bytes, kCacheLine) + kGuardBytes;
    if (block_ == nullptr) return nullptr;
    forbid_access(block_ + offset + bytes, used_ - offset - bytes);
    return reinterpret_cast<T*>(block_ + offset);
  }

  [[nodiscard]] int64_t used() const { return used_; }

 private:
  std::byte* block_ = nullptr;
  int64_t used_ = 0;
};

/// The bytes that `Layout(arena, args...)` takes.
template <class Layout, class... Args>
int64_t measure(const Args&... args) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, args...);
  return arena.used();
}

}  // namespace fulmen
