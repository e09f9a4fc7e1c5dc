#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#include "base/fail.h"

#ifdef __linux__
#include <sys/inotify.h>
#endif

namespace fulmen {

/// A node of the list that the signal handler walks. Nodes are reused and never freed, so it needs no lock.
struct GuardedRange {
  std::atomic<bool> taken = true;
  std::atomic<bool> changed = false;
  std::atomic<std::byte*> first = nullptr;
  std::atomic<std::size_t> size = 0;
  GuardedRange* next = nullptr;
};

namespace {

std::atomic<GuardedRange*> guarded_ranges = nullptr;
struct sigaction earlier_action = {};

/// Puts zeros in place of a mapping whose file has gone from under it, so that the pass which reads it can end.
bool blank_range_at(const void* address) {
  for (GuardedRange* range = guarded_ranges; range != nullptr; range = range->next) {
    std::byte* first = range->first;
    const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(first);
    if (first == nullptr || offset >= range->size) continue;
    range->changed = true;
    const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    return mmap(first, range->size, PROT_READ, flags, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  const int saved_errno = errno;
  if (!blank_range_at(info->si_addr)) {
    sigaction(signal, &earlier_action, nullptr);
    static_cast<void>(raise(signal));
  }
  errno = saved_errno;
}

GuardedRange* take_range() {
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    return sigaction(SIGBUS, &action, &earlier_action);
  }();
  for (GuardedRange* range = guarded_ranges; range != nullptr; range = range->next) {
    if (!range->taken.exchange(true)) return range;
  }
  auto* range = new GuardedRange;
  range->next = guarded_ranges;
  while (!guarded_ranges.compare_exchange_weak(range->next, range)) {
  }
  return range;
}

/// A number that stays the same until the file is written to, or -1 if the system has none to give.
int write_watch([[maybe_unused]] int file) {
#ifdef __linux__
  // A one-shot watch ends with its first event, and the next has a new number. So no event is ever read, and a forked
  // child cannot take one from its parent.
  static const int watcher = inotify_init1(IN_CLOEXEC);
  return inotify_add_watch(watcher, concat("/proc/self/fd/", file).c_str(), IN_MODIFY | IN_ONESHOT);
#else
  return -1;
#endif
}

bool same_time(const timespec& a, const timespec& b) { return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec; }

#ifdef __APPLE__
constexpr auto kModified = &stat::st_mtimespec;
constexpr auto kStatusChanged = &stat::st_ctimespec;
#else
constexpr auto kModified = &stat::st_mtim;
constexpr auto kStatusChanged = &stat::st_ctim;
#endif

}  // namespace

// Delegating makes the destructor run if this throws.
MappedFile::MappedFile(const std::filesystem::path& path) : MappedFile() {
  path_ = path.string();
  range_ = take_range();
  file_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // or a named pipe would wait for a writer
  if (file_ < 0) fail("cannot open ", path_, ": ", last_error());
  if (fstat(file_, &opened_) != 0 || !S_ISREG(opened_.st_mode))
    fail("cannot map ", path_, ": it is not a regular file");
  watch_ = write_watch(file_);
  if (opened_.st_size == 0) return;
  void* data = mmap(nullptr, opened_.st_size, PROT_READ, MAP_SHARED, file_, 0);
  if (data == MAP_FAILED) fail("cannot map ", path_, ": ", last_error());
  range_->size = size_ = opened_.st_size;
  range_->first = data_ = static_cast<std::byte*>(data);
}

MappedFile::~MappedFile() {
  if (range_ != nullptr) {
    range_->first = nullptr;
    range_->changed = false;
    range_->taken = false;
  }
  if (data_ != nullptr) munmap(data_, size_);
  if (file_ >= 0) close(file_);
}

std::string MappedFile::stamp() const {
  const auto text = [](const timespec& time) { return concat(" ", time.tv_sec, ".", time.tv_nsec); };
  return concat(path_, " ", opened_.st_ino, " ", size_, text(opened_.*kModified), text(opened_.*kStatusChanged));
}

bool MappedFile::was_written() const {
  struct stat now = {};
  if (fstat(file_, &now) != 0 || now.st_size != opened_.st_size || !same_time(now.*kModified, opened_.*kModified))
    return true;
  // A writer can put the modification time back, but not this one. It also moves for chmod, chown and rename.
  if (same_time(now.*kStatusChanged, opened_.*kStatusChanged) || watch_ < 0) return false;
  const int watch = write_watch(file_);
  return watch >= 0 && watch != watch_;
}

void MappedFile::check_unchanged() const {
  if (!range_->changed && !was_written()) return;
  range_->changed = true;
  fail(path_, " was changed, or became unreadable, after it was loaded; load the model again, and update a file that ",
       "is in use by renaming a new one over it");
}

}  // namespace fulmen
