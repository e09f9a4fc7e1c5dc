#include "base/memory.h"

#include <sys/mman.h>

#include <utility>

#include "base/sanitizer.h"

namespace fulmen {

Buffer::Buffer(int64_t bytes) {
  if (bytes == 0) return;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail("cannot reserve ", bytes, " bytes of memory: ", last_error());
  data_ = static_cast<std::byte*>(data);
  size_ = bytes;
}

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(guarded_, other.guarded_);
  return *this;
}

void Buffer::prefer_huge_pages() const {
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);
#endif
}

Buffer::~Buffer() {
  if (data_ == nullptr) return;
  allow_access(data_, guarded_);
  munmap(data_, size_);
}

std::byte* Buffer::reserve(int64_t bytes) {
  if (bytes > size_) *this = Buffer(bytes);
  allow_access(data_, size_);
  forbid_access(data_ + bytes, size_ - bytes);
  guarded_ = size_;
  return data_;
}

}  // namespace fulmen
