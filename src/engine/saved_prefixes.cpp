#include "engine/saved_prefixes.h"

#include <cstring>

namespace fulmen {
namespace {

/// State is many times a page's size, so besides the ends of a prompt and a reply it is kept only this often.
constexpr int64_t kTokensBetweenStates = 2048;

template <class T>
std::string_view as_text(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

std::string as_text(const Digest& digest) { return std::string(as_text(std::span<const uint8_t>(digest))); }

bool lacks_capture(const Sequence& sequence, int64_t index) {
  return sequence.capture && sequence.capture->wants(index) && !sequence.capture->block(index);
}

}  // namespace

Digest SavedPrefixes::key(Sequence& sequence, int64_t index, Kind kind) const {
  std::vector<Digest>& keys = sequence.page_keys;
  while (std::ssize(keys) <= index) {
    const Digest before = keys.empty() ? sha256(concat(as_text(identity_), sequence.cache_salt())) : keys.back();
    keys.push_back(sha256(concat(as_text(before), as_text(page_tokens(sequence, std::ssize(keys))))));
  }
  if (kind == Kind::page) return keys[index];
  const std::string shape = kind == Kind::capture ? setup_.run.capture_shape.text() : "";
  return sha256(concat(as_text(keys[index]), static_cast<char>(kind), shape));
}

bool SavedPrefixes::read(const Digest& key, CachePart part) {
  return disk_.read(key, contents_->bytes(part), buffer_) && std::ssize(buffer_) == contents_->bytes(part);
}

void SavedPrefixes::write(const Digest& key, CachePart part, int32_t number) {
  if (disk_.renew(key)) return;
  buffer_.resize(contents_->bytes(part));
  contents_->download(part, number, buffer_.data());
  disk_.write(key, buffer_);
}

int64_t SavedPrefixes::listed_end(Sequence& sequence, const PrefixCache& cache) const {
  int64_t end = sequence.allocation.cached_pages;
  std::optional<int32_t> page = sequence.allocation.last_cached_page();
  for (int64_t index = end; index < sequence.skippable_rows() / page_size(); ++index) {
    if (page) page = cache.find(*page, sequence.cache_salt(), page_tokens(sequence, index));
    const auto is_listed = [&](Kind kind) { return disk_.lists(key(sequence, index, kind)); };
    if (!page && !is_listed(Kind::page)) break;
    if (lacks_capture(sequence, index) && !(page && cache.capture(*page)) && !is_listed(Kind::capture)) break;
    if (!has_state() || (page && cache.state(*page)) || is_listed(Kind::state)) end = index + 1;
  }
  return end;
}

std::vector<int32_t> SavedPrefixes::restore(Sequence& sequence, PrefixCache& cache) {
  disk_.refresh();
  const int64_t first = sequence.allocation.cached_pages;
  const int64_t end = listed_end(sequence, cache);
  std::vector<int32_t> pages;
  pages.reserve(end - first);
  try {
    for (int64_t index = first; index < end; ++index) {
      const int32_t parent = pages.empty() ? sequence.allocation.last_cached_page() : pages.back();
      const std::optional<int32_t> page = restore_page(sequence, index, parent, cache);
      if (!page) break;
      pages.push_back(*page);
      if (!restore_capture(sequence, index, *page, cache)) break;
    }
    if (has_state()) restore_last_state(sequence, pages, cache);
  } catch (...) {
    for (auto page = pages.rbegin(); page != pages.rend(); ++page) cache.release(*page);
    cache.trim_captures(0);
    throw;
  }
  return pages;
}

std::optional<int32_t> SavedPrefixes::restore_page(Sequence& sequence, int64_t index, int32_t parent,
                                                   PrefixCache& cache) {
  const std::span<const int32_t> tokens = page_tokens(sequence, index);
  if (const std::optional<int32_t> cached = cache.find(parent, sequence.cache_salt(), tokens)) {
    cache.hold(*cached);
    return cached;
  }
  if (!read(key(sequence, index, Kind::page), CachePart::page)) return std::nullopt;
  const int32_t page = cache.take();
  try {
    contents_->upload(CachePart::page, page, buffer_.data());
    restored_tokens_ += page_size();
    return cache.publish(parent, sequence.cache_salt(), tokens, page);
  } catch (...) {
    cache.release(page);
    throw;
  }
}

/// The entry is the size of the selections' stream, then the block's bytes.
bool SavedPrefixes::restore_capture(Sequence& sequence, int64_t index, int32_t page, PrefixCache& cache) {
  if (!lacks_capture(sequence, index) || cache.capture(page)) return true;
  TraceBlock::Extent extent = {index * page_size(), page_size()};
  const int64_t most = setup_.run.capture_bytes(extent.first_row, extent.first_row + extent.rows);
  if (!disk_.read(key(sequence, index, Kind::capture), most, buffer_) || buffer_.size() < sizeof(int64_t)) return false;
  std::memcpy(&extent.selection_bytes, buffer_.data(), sizeof(int64_t));
  const std::string_view bytes = as_text(std::span<const std::byte>(buffer_)).substr(sizeof(int64_t));
  extent.expert_bytes = std::ssize(bytes) - extent.selection_bytes;
  cache.attach(page, std::make_shared<TraceBlock>(setup_.run.capture_shape.checked(), extent, std::string(bytes)));
  return true;
}

void SavedPrefixes::restore_last_state(Sequence& sequence, std::span<const int32_t> pages, PrefixCache& cache) {
  for (; !pages.empty(); pages = pages.first(pages.size() - 1)) {
    const int64_t index = sequence.allocation.cached_pages + std::ssize(pages) - 1;
    if (lacks_capture(sequence, index) && !cache.capture(pages.back())) continue;
    if (cache.state(pages.back())) return;
    if (!read(key(sequence, index, Kind::state), CachePart::slot)) continue;
    const int32_t slot = cache.take_slot();
    try {
      contents_->upload(CachePart::slot, slot, buffer_.data());
    } catch (...) {
      cache.release_slot(slot);
      throw;
    }
    return cache.attach_state(pages.back(), slot);
  }
}

void SavedPrefixes::save_page(Sequence& sequence, int64_t index, int32_t page, const PrefixCache& cache, bool is_last) {
  if (const PrefixCache::Block& block = cache.capture(page)) {
    if (const Digest own = key(sequence, index, Kind::capture); !disk_.renew(own)) {
      std::string unused;
      const std::string entry = concat(as_text(std::span(&block->extent().selection_bytes, 1)), block->load(unused));
      disk_.write(own, std::as_bytes(std::span(entry)));
    }
  }
  const int64_t end = (index + 1) * page_size();
  const bool ends_prompt = index + 1 == (sequence.output.prompt_tokens - 1) / page_size();
  const bool is_due = is_last || ends_prompt || cache.is_favoured(page) || end % kTokensBetweenStates < page_size();
  if (const std::optional<int32_t> slot = cache.state(page); slot && is_due) {
    write(key(sequence, index, Kind::state), CachePart::slot, *slot);
  } else if (has_state()) {
    disk_.renew(key(sequence, index, Kind::state));
  }
  write(key(sequence, index, Kind::page), CachePart::page, page);
}

void SavedPrefixes::save(Sequence& sequence, const PrefixCache& cache, bool has_ended) {
  // A prefix that is larger than the limit would push out its own start.
  const int64_t most = disk_.most_bytes() / DiskStore::bytes_on_disk(contents_->bytes(CachePart::page));
  const int64_t rows = std::min(sequence.output.computed_tokens, std::ssize(sequence.tokens()));
  const int64_t end = std::min(rows / page_size(), most);
  if (!has_ended && sequence.saved_pages >= end) return;
  // A request that has ended holds no pages, so they are found by their tokens.
  std::vector<int32_t> pages;
  while (std::ssize(pages) < end) {
    const std::optional<int32_t> page = cache.find(pages.empty() ? kNoPage : pages.back(), sequence.cache_salt(),
                                                   page_tokens(sequence, std::ssize(pages)));
    if (!page) break;
    pages.push_back(*page);
  }
  disk_.refresh();
  // From the end, so that the start of a prefix is the last to be deleted.
  const int64_t first = has_ended ? 0 : std::exchange(sequence.saved_pages, std::ssize(pages));
  for (int64_t index = std::ssize(pages) - 1; index >= first; --index) {
    save_page(sequence, index, pages[index], cache, has_ended && index + 1 == std::ssize(pages));
  }
}

}  // namespace fulmen
