#pragma once

#include <vector>

#include "base/memory.h"
#include "ops/rows.h"

namespace fulmen {

/// A stack of temporaries whose memory is reused from pass to pass.
class Workspace {
 public:
  /// Gives back everything that was taken while it lived.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), depth_(workspace.depth_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { workspace_.depth_ = depth_; }

   private:
    Workspace& workspace_;
    std::size_t depth_;
  };

  /// The contents are left over from earlier use.
  template <class T>
  std::span<T> array(int64_t count) {
    if (depth_ == buffers_.size()) buffers_.emplace_back();
    std::byte* data = buffers_[depth_++].reserve(checked_product("a temporary", count, sizeof(T)));
    return {reinterpret_cast<T*>(data), static_cast<std::size_t>(count)};
  }

  Rows rows(int64_t count, int64_t width) {
    return {array<float>(checked_product("a temporary", count, width)).data(), count, width, width};
  }

 private:
  std::vector<Buffer> buffers_;
  std::size_t depth_ = 0;
};

}  // namespace fulmen
