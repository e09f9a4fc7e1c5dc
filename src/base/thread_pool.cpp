#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/host.h"
#include "base/sizes.h"
#include "fulmen/executor.h"

namespace fulmen {
namespace {

/// Longer than the gaps between a forward pass's loops, so that a pass wakes its threads once.
constexpr std::chrono::microseconds kSpinTime(300);

/// Returns false if `ready` stayed false for kSpinTime.
template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (ready()) return true;
      spin_pause();
    }
    std::this_thread::yield();  // the thread that we wait for may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

/// The threads. A loop ends when its tasks have, so a descheduled idle thread delays nobody.
class Crew {
 public:
  explicit Crew(int threads) {
    try {
      for (int worker = 1; worker < threads; ++worker) threads_.emplace_back([this, worker] { serve(worker); });
    } catch (const std::system_error& error) {
      stop();
      fail("cannot start ", threads, " threads (", error.what(), "); ask for fewer");
    }
  }
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew() { stop(); }

  void run(int64_t count, Executor::Task task) {
    task_ = &task;
    count_ = count;
    unfinished_.store(count);
    unclaimed_.store(count);
    wake_sleepers();
    work(0);
    wait([this] { return unfinished_.load() == 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  template <class Ready>
  void wait(const Ready& ready) {
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void wake_sleepers() {
    if (sleepers_.load() == 0) return;
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

  void work(int worker) {
    int64_t left = unclaimed_.load();
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      // The claim keeps this loop's task_ and count_ alive.
      try {
        (*task_)(count_ - left, worker);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        error_ = std::current_exception();
      }
      if (unfinished_.fetch_sub(1) == 1 && worker != 0) wake_sleepers();
      left = unclaimed_.load();
    }
  }

  void serve(int worker) {
    while (!stopping_.load()) {
      wait([this] { return unclaimed_.load() > 0 || stopping_.load(); });
      work(worker);
    }
  }

  void stop() {
    stopping_.store(true);
    wake_sleepers();
    for (std::thread& thread : threads_) thread.join();
  }

  alignas(kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  std::atomic<bool> stopping_ = false;
  const Executor::Task* task_ = nullptr;
  int64_t count_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
};

/// Changes in the child at every fork.
int fork_depth() {
  static std::atomic<int> depth = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth.load(std::memory_order_relaxed);
}

class ThreadPool final : public Executor {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() override { abandon_forked_crew(); }

  [[nodiscard]] int threads() const override { return threads_; }

  void run(int64_t count, Task task) override {
    if (count <= 1 || threads_ == 1) {
      for (int64_t i = 0; i < count; ++i) task(i, 0);
      return;
    }
    abandon_forked_crew();
    if (!crew_) crew_ = std::make_unique<Crew>(threads_);
    crew_->run(count, task);
  }

 private:
  /// A child has none of the crew's threads, so it can neither use nor join them.
  void abandon_forked_crew() {
    if (fork_depth_ == fork_depth()) return;
    fork_depth_ = fork_depth();
    [[maybe_unused]] const Crew* abandoned = crew_.release();
  }

  int threads_;
  int fork_depth_ = fork_depth();
  std::unique_ptr<Crew> crew_;
};

}  // namespace

std::unique_ptr<Executor> make_thread_pool(int threads) {
  check_range("threads (0 takes all cores)", threads, 0, kMaxThreads);
  return std::make_unique<ThreadPool>(threads > 0 ? threads : std::min(usable_cores(), kMaxThreads));
}

}  // namespace fulmen
