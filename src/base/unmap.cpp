#include "base/unmap.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>

#include "base/fail.h"

namespace fulmen {
namespace {

std::span<std::byte> whole_pages(std::span<const std::byte> part) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* first = const_cast<std::byte*>(part.data());
  std::size_t size = part.size();
  if (std::align(page, page, first, size) == nullptr) return {};
  return {static_cast<std::byte*>(first), size / page * page};
}

}  // namespace

void unmap_within(std::span<const std::byte> part) {
  const std::span<std::byte> pages = whole_pages(part);
  const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (!pages.empty() && mmap(pages.data(), pages.size(), PROT_NONE, flags, -1, 0) == MAP_FAILED) {
    fail("cannot unmap ", pages.size(), " bytes of a file: ", last_error());
  }
}

void release_pages(std::span<const std::byte> part) {
  if (const std::span<std::byte> pages = whole_pages(part); !pages.empty())
    madvise(pages.data(), pages.size(), MADV_DONTNEED);
}

}  // namespace fulmen
