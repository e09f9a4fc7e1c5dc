#pragma once

#include <cstdint>
#include <memory>

#include "fulmen/function_ref.h"

namespace fulmen {

/// Runs the kernels' parallel loops. Implement it to lend fulmen your own threads.
class Executor {
 public:
  /// `worker` is below threads(), and no two tasks that run at once share one.
  using Task = FunctionRef<void(std::int64_t task, int worker)>;

  virtual ~Executor() = default;
  [[nodiscard]] virtual int threads() const = 0;
  /// Returns when tasks 0 .. count-1 have all ended, and rethrows an exception from one of them.
  virtual void run(std::int64_t count, Task task) = 0;
};

inline constexpr int kMaxThreads = 1024;

/// The built-in pool, for one caller at a time, who works too. It survives `fork`.
/// `threads` = 0 takes every core that affinity and the container's quota allow.
std::unique_ptr<Executor> make_thread_pool(int threads = 0);

}  // namespace fulmen
