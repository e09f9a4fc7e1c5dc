#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "fulmen/trace.h"
#include "memory/page_pool.h"

namespace fulmen {

inline constexpr int32_t kNoPage = -1;

/// The pool's pages, of which the full ones stay findable by their tokens until the space is needed.
/// One page number addresses every cache, so a hit restores the indexer's keys with the rest.
/// Whoever holds a page holds all those before it, so pages are evicted from the end of a prefix first.
/// Only take, take_slot, find and publish allocate, and they change nothing if that fails.
class PrefixCache {
 public:
  using Block = std::shared_ptr<const TraceBlock>;

  PrefixCache(int64_t pages, int64_t slots) : pool_(pages), slots_(slots) {}

  [[nodiscard]] int64_t total() const { return pool_.total(); }
  /// Free or evictable.
  [[nodiscard]] int64_t available() const { return pool_.available() + std::ssize(idle_); }
  [[nodiscard]] int64_t cached() const { return std::ssize(entries_); }
  [[nodiscard]] int64_t capture_bytes() const { return capture_bytes_; }

  /// A page to write to. One must be available.
  int32_t take();
  /// Gives up a page that came from take, hold or publish.
  void release(int32_t page);

  /// The cached page that holds these tokens after the page `parent`. A prefix's first page must have the same salt.
  [[nodiscard]] std::optional<int32_t> find(int32_t parent, std::string_view salt,
                                            std::span<const int32_t> tokens) const;
  void hold(int32_t page);
  /// Trades a taken page, now full, for a held one with the same contents: itself, unless another came first.
  int32_t publish(int32_t parent, std::string_view salt, std::span<const int32_t> tokens, int32_t page);

  /// The choices that a cached page's tokens made. Null unless a capturing request computed it.
  [[nodiscard]] const Block& capture(int32_t page) const { return entries_.at(page).capture; }
  /// Keeps the first that a page is given.
  void attach(int32_t page, const Block& block);
  /// Drops the captures of unheld pages, oldest first, until all take at most `bytes`. If that cannot be done, it
  /// drops none and returns false.
  bool trim_captures(int64_t bytes);
  /// The same for held pages too, which is safe only while none of their holders captures.
  void evict_captures(int64_t bytes);

  // Some models also keep state for each request, in a slot. A hit then ends at a page that has a copy of it.

  [[nodiscard]] int64_t total_slots() const { return slots_.total(); }
  [[nodiscard]] int64_t available_slots() const { return slots_.available() + std::ssize(with_state_); }
  /// One must be available. An evicted copy stays in the slot until it is written to.
  int32_t take_slot();
  void release_slot(int32_t slot) { slots_.give_back(slot); }
  /// The slot with the state after a cached page.
  [[nodiscard]] std::optional<int32_t> state(int32_t page) const { return entries_.at(page).state; }
  /// Takes the slot over, and frees it if the page has a copy already.
  void attach_state(int32_t page, int32_t slot);
  /// Makes a page's copy the last to be evicted, and immune to demote_state.
  void favour_state(int32_t page);
  [[nodiscard]] bool is_favoured(int32_t page) const { return entries_.at(page).favoured; }
  /// Makes it the first.
  void demote_state(int32_t page);

  /// Forgets every unheld page.
  void flush();

 private:
  using Key = std::tuple<int32_t, std::string, std::vector<int32_t>>;
  using Index = std::map<Key, int32_t>;
  using Queue = std::list<int32_t>;

  struct Entry {
    Queue unqueued;              ///< owns the next two nodes while they are in no queue
    Queue::iterator idle;        ///< in idle_ without holders
    Queue::iterator with_state;  ///< in with_state_ with a state
    Index::iterator place = {};
    int64_t holders = 1;
    Block capture = {};
    std::optional<int32_t> state = {};
    bool favoured = false;
  };

  static Key key_of(int32_t parent, std::string_view salt, std::span<const int32_t> tokens);
  void evict_oldest();
  void drop_capture(Entry& entry);
  void drop_state(Entry& entry);

  PagePool pool_;
  PagePool slots_;
  Queue with_state_;
  Index index_;
  std::unordered_map<int32_t, Entry> entries_;
  Queue idle_;
  int64_t capture_bytes_ = 0;
};

}  // namespace fulmen
