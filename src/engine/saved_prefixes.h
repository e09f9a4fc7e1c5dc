#pragma once

#include "base/disk_store.h"
#include "engine/prefix_cache.h"
#include "engine/sequence.h"
#include "memory/paged_cache.h"

namespace fulmen {

/// The prefix cache's second tier. A page is written as soon as it is cached, so neither an eviction nor a crash loses
/// it. Its key is a hash of the engine's identity, the request's salt and all tokens up to its end. A page's capture,
/// and the state after it, are entries of their own.
class SavedPrefixes {
 public:
  /// The caches' pages and slots as bytes.
  class Contents {
   public:
    virtual ~Contents() = default;
    [[nodiscard]] virtual int64_t bytes(CachePart part) const = 0;
    virtual void download(CachePart part, int32_t number, std::byte* host) const = 0;
    virtual void upload(CachePart part, int32_t number, const std::byte* host) const = 0;
  };

  /// The setup must outlive it.
  SavedPrefixes(const Setup& setup, DiskStore disk, std::unique_ptr<Contents> contents)
      : setup_(setup), disk_(std::move(disk)), contents_(std::move(contents)) {}

  [[nodiscard]] DiskStore& disk() { return disk_; }
  /// Of all that a page's bits depend on besides its tokens. No request may have keys from another.
  void set_identity(const Digest& identity) { identity_ = identity; }
  [[nodiscard]] int64_t restored_tokens() const { return restored_tokens_; }

  /// Brings what it can use after its own cached pages into the cache, which must have room. Returns those pages, held.
  std::vector<int32_t> restore(Sequence& sequence, PrefixCache& cache);
  /// Writes the pages that have been cached since the last call. At its end it goes over them all.
  void save(Sequence& sequence, const PrefixCache& cache, bool has_ended);

 private:
  enum class Kind : char { page = 'p', state = 's', capture = 'c' };

  [[nodiscard]] int64_t page_size() const { return setup_.run.format.page_size; }
  [[nodiscard]] bool has_state() const { return contents_->bytes(CachePart::slot) > 0; }
  [[nodiscard]] std::span<const int32_t> page_tokens(const Sequence& sequence, int64_t index) const {
    return sequence.tokens().subspan(index * page_size(), page_size());
  }
  Digest key(Sequence& sequence, int64_t index, Kind kind) const;
  bool read(const Digest& key, CachePart part);
  void write(const Digest& key, CachePart part, int32_t number);

  /// The end of the pages that look usable.
  int64_t listed_end(Sequence& sequence, const PrefixCache& cache) const;
  /// Returns it held, or nothing.
  std::optional<int32_t> restore_page(Sequence& sequence, int64_t index, int32_t parent, PrefixCache& cache);
  bool restore_capture(Sequence& sequence, int64_t index, int32_t page, PrefixCache& cache);
  void restore_last_state(Sequence& sequence, std::span<const int32_t> pages, PrefixCache& cache);
  void save_page(Sequence& sequence, int64_t index, int32_t page, const PrefixCache& cache, bool is_last);

  const Setup& setup_;
  DiskStore disk_;
  std::unique_ptr<Contents> contents_;
  Digest identity_ = {};
  std::vector<std::byte> buffer_;
  int64_t restored_tokens_ = 0;
};

}  // namespace fulmen
