#include "fulmen/context.h"

#include <utility>

#include "base/memory.h"
#include "kernels/table.h"

namespace fulmen {

std::vector<std::string_view> available_isas() {
  std::vector<std::string_view> names;
  for (const KernelTableRow& row : kernel_table()) {
    if (row.runs_here) names.push_back(row.isa);
  }
  return names;
}

Context::Context(int threads, std::string_view isa) : Context(make_thread_pool(threads), isa) {}

Context::Context(std::shared_ptr<Executor> executor, std::string_view isa)
    : Context(std::move(executor), choose_kernels(isa)) {}

Context::Context(std::shared_ptr<Executor> executor, const KernelSet& kernels)
    : executor_(std::move(executor)), kernels_(&kernels), scratch_(std::make_unique<Buffer>()) {
  if (!executor_) fail("Context: the executor is null; pass make_thread_pool() or your own");
  check_range("the executor's thread count", executor_->threads(), 1, kMaxThreads);
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

std::string_view Context::isa() const { return kernels_->isa; }
int64_t Context::scratch_bytes() const { return scratch_->size(); }
std::byte* Context::scratch(int64_t bytes) { return scratch_->reserve(bytes); }

}  // namespace fulmen
