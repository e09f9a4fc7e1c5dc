#include "base/disk_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <tuple>
#include <utility>

namespace fulmen {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDiskBlock = 4096;

struct Header {
  std::array<char, 6> magic = {'f', 'u', 'l', 'm', 'e', 'n'};
  uint16_t version = 1;
  uint64_t size = 0;
  uint64_t checksum = 0;
  Digest key = {};

  bool operator==(const Header&) const = default;
};

Header header_of(const Digest& key, std::span<const std::byte> blob) {
  return {.size = blob.size(), .checksum = fast_hash(blob), .key = key};
}

class File {
 public:
  File(const fs::path& path, int flags)
      : descriptor_(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  /// -1 unless it is a plain file of this user's.
  [[nodiscard]] int64_t size() const {
    struct stat status = {};
    return fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() ? status.st_size
                                                                                                     : -1;
  }

  /// Calls read or write until all bytes are done.
  template <class Byte>
  bool transfer(const auto& call, std::span<Byte> bytes) const {
    while (descriptor_ >= 0 && !bytes.empty()) {
      const ssize_t done = call(descriptor_, bytes.data(), std::min<std::size_t>(bytes.size(), 1 << 30));
      if (done == 0 || (done < 0 && errno != EINTR)) break;
      bytes = bytes.subspan(std::max<ssize_t>(done, 0));
    }
    return descriptor_ >= 0 && bytes.empty();
  }

 private:
  int descriptor_;
};

bool is_entry(const std::string& name) {
  return name.size() == 2 * sizeof(Digest) && name.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

DiskStore::DiskStore(const fs::path& folder, int64_t most_bytes, Warn warn)
    : most_bytes_(most_bytes), warn_(std::move(warn)) {
  std::error_code error;
  folder_ = fs::absolute(folder, error);
  if (!error) fs::create_directories(folder_.parent_path(), error);
  if (!error && mkdir(folder_.c_str(), 0700) != 0 && errno != EEXIST) error = {errno, std::generic_category()};
  if (error)
    fail("cannot make the folder ", folder.string(), ": ", error.message(), "; name one that you may write to");
  // Even the names would let another user test a guess at a prompt.
  struct stat status = {};
  if (stat(folder_.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      chmod(folder_.c_str(), 0700) != 0) {
    fail(folder.string(), " is not a folder of this user's that can be written to; name another");
  }
  scan();
}

int64_t DiskStore::bytes_on_disk(int64_t size) {
  return round_up(size + static_cast<int64_t>(sizeof(Header)), kDiskBlock);
}

void DiskStore::note_own_change() {
  std::error_code ignored;
  changed_ = fs::last_write_time(folder_, ignored);
}

void DiskStore::refresh() {
  if (std::error_code ignored; fs::last_write_time(folder_, ignored) != changed_) scan();
}

void DiskStore::scan() {
  mkdir(folder_.c_str(), 0700);  // in case it was deleted to make space
  note_own_change();
  std::vector<std::tuple<fs::file_time_type, std::string, int64_t>> found;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator(); file.increment(error)) {
    std::error_code gone;
    const auto size = static_cast<int64_t>(file->file_size(gone));
    if (const std::string name = file->path().filename().string(); !gone && is_entry(name))
      found.emplace_back(file->last_write_time(gone), name, round_up(size, kDiskBlock));
  }
  std::ranges::sort(found);
  std::list<Entry> entries;
  std::map<std::string, std::list<Entry>::iterator> index;
  int64_t total = 0;
  for (const auto& [time, name, bytes] : found) {
    const auto known = index_.find(name);
    index[name] = entries.insert(entries.end(), {name, bytes, known != index_.end() && known->second->is_sound});
    total += bytes;
  }
  entries_.swap(entries);
  index_.swap(index);
  bytes_ = total;
  shrink_to(most_bytes_);
}

void DiskStore::remove(const std::string& name) {
  unlink((folder_ / name).c_str());
  note_own_change();
  if (const auto node = index_.extract(name)) {
    bytes_ -= node.mapped()->bytes;
    entries_.erase(node.mapped());
  }
}

void DiskStore::shrink_to(int64_t bytes) {
  while (bytes_ > bytes && !entries_.empty()) remove(std::string(entries_.front().name));
}

bool DiskStore::renew(const Digest& key) {
  const auto found = index_.find(to_hex(key));
  if (found == index_.end() || !found->second->is_sound) return false;
  entries_.splice(entries_.end(), entries_, found->second);
  // The system's own time stamps are too coarse to keep the order for the next process.
  std::error_code gone;
  fs::last_write_time(folder_ / found->first, fs::file_time_type::clock::now(), gone);
  return !gone;
}

bool DiskStore::read(const Digest& key, int64_t most_size, std::vector<std::byte>& blob) {
  const std::string name = to_hex(key);
  const auto found = index_.find(name);
  if (found == index_.end()) return false;
  const File file(folder_ / name, O_RDONLY);
  const int64_t size = file.size() - static_cast<int64_t>(sizeof(Header));
  Header header;
  if (size >= 0 && size <= most_size && file.transfer(::read, std::as_writable_bytes(std::span(&header, 1)))) {
    blob.resize(size);
    if (file.transfer(::read, std::span(blob)) && header == header_of(key, blob)) return found->second->is_sound = true;
  }
  remove(name);
  return false;
}

/// It writes in place and never syncs, since the checksum shows whatever a crash leaves.
void DiskStore::write(const Digest& key, std::span<const std::byte> blob) {
  const int64_t bytes = bytes_on_disk(std::ssize(blob));
  if (bytes > most_bytes_) return;
  const std::string name = to_hex(key);
  const fs::path path = folder_ / name;
  remove(name);
  shrink_to(most_bytes_ - bytes);
  std::list<Entry> fresh = {{name, bytes, true}};
  index_[name] = fresh.begin();
  entries_.splice(entries_.end(), fresh);
  bytes_ += bytes;
  const Header header = header_of(key, blob);
  const File file(path, O_WRONLY | O_CREAT | O_EXCL);
  if (file.transfer(::write, std::as_bytes(std::span(&header, 1))) && file.transfer(::write, blob)) {
    renew(key);
    return note_own_change();
  }
  const int error = errno;
  remove(name);
  // On a full disk the old entries make room for the next.
  if (error == ENOSPC || error == EDQUOT) shrink_to(bytes_ - 2 * bytes);
  if (error == EEXIST || std::exchange(has_warned_, true)) return;
  warn_(concat("cannot write to ", folder_.string(), ": ", std::generic_category().message(error),
               "; requests go on, but not all their prefixes are saved"));
}

}  // namespace fulmen
