#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

namespace fulmen {

struct GuardedRange;

/// A whole file, mapped read-only. Another program may write to it, so what was computed from its bytes counts only if
/// check_unchanged() passes afterwards. If the file is cut short it reads as zeros, and raises no SIGBUS.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_, size_}; }
  /// Differs for another file, and for this one after any change.
  [[nodiscard]] std::string stamp() const;
  /// Throws, now and ever after, if the file has been written to. Deleting it, or renaming another over it, leaves the
  /// mapped bytes alone. Any thread may call it.
  void check_unchanged() const;

 private:
  MappedFile() = default;
  [[nodiscard]] bool was_written() const;

  std::string path_;
  int file_ = -1;
  int watch_ = -1;
  struct stat opened_ = {};
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  GuardedRange* range_ = nullptr;
};

}  // namespace fulmen
