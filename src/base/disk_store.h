#pragma once

#include <filesystem>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "base/digest.h"
#include "base/sizes.h"

namespace fulmen {

/// Blobs in a private folder, of which the least recently used give way to a limit. It is only a cache: an entry that
/// is torn, damaged or another user's is absent, and a write may come to nothing. Processes may share the folder.
///
/// A file is named by its key. It holds "fulmen", a version of 16 bits, the blob's size and its XXH64 with 64 bits
/// each, the key, and then the blob. Numbers are little-endian.
class DiskStore {
 public:
  using Warn = std::function<void(const std::string&)>;

  /// Throws if the folder cannot be made or used.
  DiskStore(const std::filesystem::path& folder, int64_t most_bytes, Warn warn);

  /// What a blob counts towards the limit.
  static int64_t bytes_on_disk(int64_t size);
  [[nodiscard]] int64_t most_bytes() const { return most_bytes_; }
  /// Takes in what other processes have written or deleted.
  void refresh();
  /// It may still turn out to be damaged.
  [[nodiscard]] bool lists(const Digest& key) const { return index_.contains(to_hex(key)); }
  /// Whether this process has written or read it. If so, it becomes the most recently used.
  bool renew(const Digest& key);
  /// False if it is absent, or larger than `most_size`.
  bool read(const Digest& key, int64_t most_size, std::vector<std::byte>& blob);
  void write(const Digest& key, std::span<const std::byte> blob);

 private:
  struct Entry {
    std::string name;
    int64_t bytes;
    bool is_sound = false;
  };

  void scan();
  void remove(const std::string& name);
  void shrink_to(int64_t bytes);
  void note_own_change();

  std::filesystem::path folder_;
  int64_t most_bytes_;
  Warn warn_;
  std::list<Entry> entries_;  ///< oldest first
  std::map<std::string, std::list<Entry>::iterator> index_;
  int64_t bytes_ = 0;
  std::filesystem::file_time_type changed_;
  bool has_warned_ = false;
};

}  // namespace fulmen
