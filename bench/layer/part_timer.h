#pragma once

// Tells where a forward pass's time goes, without a hook in the model: a parallel loop counts for the kernel it calls.

#include <array>
#include <atomic>
#include <chrono>

#include "fulmen/context.h"
#include "kernels/table.h"

namespace fulmen {

enum class Part : uint8_t { weights, absorb, select, attention, other };

struct PartTotals {
  double seconds = 0;
  double operations = 0;
  double bytes = 0;
};

/// One at a time, since the kernels that it wraps are plain functions.
class PartTimer final : public Executor {
 public:
  explicit PartTimer(int threads) : pool_(make_thread_pool(threads)), kernels_(real()), model_(*real().model) {
    if (real().select == nullptr) fail("the reference path has no parts to time; unset FULMEN_ISA");
    select_ = *real().select;
    select_.round_head = tagged<Part::select, &KernelSet::select, &SelectOps::round_head>;
    select_.admit = tagged<Part::select, &KernelSet::select, &SelectOps::admit>;
    model_.attend.block = attend<&ModelOps::attend>;
    model_.matmul = [](const MatmulTask& task) {
      real().model->matmul(task);
      count(Part::weights, task);
    };
    model_.matmul_transposed = [](const MatmulTask& task) {
      real().model->matmul_transposed(task);
      count(Part::absorb, task);
    };
    if (model_.attend_bf16.block != nullptr) {
      model_.attend_bf16.block = attend<&ModelOps::attend_bf16>;
      model_.matmul_bf16 = counted<Part::weights, &ModelOps::matmul_bf16>;
      model_.matmul_transposed_bf16 = counted<Part::absorb, &ModelOps::matmul_transposed_bf16>;
    }
    if (model_.matmul_int8 != nullptr) model_.matmul_int8 = counted<Part::weights, &ModelOps::matmul_int8>;
    kernels_.select = &select_;
    kernels_.model = &model_;
  }

  [[nodiscard]] const KernelSet& kernels() const { return kernels_; }
  [[nodiscard]] int threads() const override { return pool_->threads(); }

  void run(int64_t tasks, Task task) override {
    part = Part::other;
    const auto start = std::chrono::steady_clock::now();
    pool_->run(tasks, task);
    PartTotals& sums = totals[static_cast<int>(part.load())];
    sums.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    sums.operations += static_cast<double>(operations.exchange(0));
    sums.bytes += static_cast<double>(bytes.exchange(0));
  }

  /// Operations and bytes are counted for matrices only.
  std::array<PartTotals, static_cast<int>(Part::other) + 1> totals = {};

 private:
  static const KernelSet& real() {
    static const KernelSet& chosen = choose_kernels({});
    return chosen;
  }

  template <Part Tag, auto Table, auto Kernel, class... Arguments>
  static auto tagged(Arguments... arguments) -> decltype((real().*Table->*Kernel)(arguments...)) {
    if (part.load(std::memory_order_relaxed) != Tag) part = Tag;
    return (real().*Table->*Kernel)(arguments...);
  }

  template <auto Ops>
  static void attend(AttentionState& state, const KvBlock& block, const KvBlock& next) {
    if (part.load(std::memory_order_relaxed) != Part::attention) part = Part::attention;
    (real().model->*Ops).block(state, block, next);
  }

  template <Part Tag, auto Kernel>
  static bool counted(const MatmulTask& task) {
    const bool done = (real().model->*Kernel)(task);
    if (done) count(Tag, task);
    return done;
  }

  static void count(Part tag, const MatmulTask& task) {
    part = tag;
    operations += 2 * task.rows * task.count * task.weights->columns;
    bytes += task.weights->bytes() * task.count / task.weights->rows;
  }

  static inline std::atomic<Part> part = Part::other;
  static inline std::atomic<int64_t> operations = 0;
  static inline std::atomic<int64_t> bytes = 0;

  std::unique_ptr<Executor> pool_;
  KernelSet kernels_;
  SelectOps select_ = {};
  ModelOps model_;
};

}  // namespace fulmen
