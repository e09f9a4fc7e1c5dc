#pragma once

#include <functional>
#include <list>
#include <vector>

#include "engine/prefix_cache.h"
#include "engine/saved_prefixes.h"
#include "engine/sequence.h"

namespace fulmen {

/// A sequence's share of a pass.
struct ScheduledChunk {
  Sequence* sequence;
  int64_t first_position;
  int64_t rows;
  std::weak_ptr<int> lease = {};
  bool decodes = false;  ///< then any rows after its first are a draft

  /// False once the sequence has ended or lost its place, after which it may no longer exist.
  [[nodiscard]] bool is_wanted() const { return !lease.expired(); }
};

/// Decides which tokens run next, and gives them pages. Requests start in order. When the pages run out the newest
/// gives way, and later recomputes whatever the prefix cache has lost by then. Capture memory is shared in the same way
/// among the requests that capture, and one that waits for it lets the others pass.
class Scheduler {
 public:
  struct Limits {
    int64_t pages;
    int64_t slots;  ///< 0 if the model keeps no state for each request
    int64_t page_size;
    int64_t chunk_rows;
    int64_t step_rows;
    int64_t max_running;
    int64_t capture_bytes;
    bool caches_prefixes;
    int64_t passes;  ///< under way at once; they run and end in order
    bool speculates = false;
  };

  using CopySlot = std::function<void(int32_t from, int32_t to)>;

  /// `saved` may be null, and must outlive it.
  Scheduler(const Limits& limits, CopySlot copy_slot, SavedPrefixes* saved = nullptr)
      : limits_(limits), copy_slot_(std::move(copy_slot)), saved_(saved), cache_(limits.pages, limits.slots) {}

  void add(Sequence& sequence);
  /// Frees its pages, and never fails. It may be waiting, running or already removed.
  void remove(Sequence& sequence);

  /// One token of each decoding request, which several passes divide among them, up to a chunk of others, and drafts
  /// in the rows that are left. Empty when there is nothing to do before a pass ends.
  std::vector<ScheduledChunk> next_chunks();
  /// After some of its rows have run: caches the pages that they filled, and removes it if it has finished. If it
  /// drew another token than was drafted, the rest of its chunk is no longer wanted.
  /// If that fails, the caller must remove it.
  void advanced(Sequence& sequence);
  /// Gives a decoding request pages for up to that many further tokens, as far as no other is short of them. Returns
  /// how many have a place.
  int64_t make_room_for_draft(Sequence& sequence, int64_t tokens);
  /// Between passes: writes its newly cached pages to disk, or at its end any that the disk lacks.
  void save(Sequence& sequence, bool has_ended);
  /// After a step that broke off: takes back all passes under way. Pages can be written again, but state in a slot may
  /// have moved on already.
  void interrupted();
  /// Empties the prefix cache, unless there are requests.
  bool flush();
  /// Empties it in any case. Running requests lose their pages, and wait again.
  void drop_all_pages();

  void report(EngineStats& stats) const;

 private:
  // Lists, so that a request changes sides without an allocation. Each is sorted by id.
  using Queue = std::list<Sequence*>;
  enum class Room : uint8_t { found, no_pages, no_capture_memory };

  std::vector<ScheduledChunk> place_and_share();
  void grow_running();
  /// The running request that has to give way before this one can go on, if any.
  Queue::iterator grow(Sequence& sequence);
  void add_page(CacheAllocation& place);
  void preempt(Queue::iterator running);
  void fit_waiting_capture(Sequence& sequence);
  void preempt_all();
  void admit_waiting();
  Room admit(Sequence& sequence);
  Room find_room(Sequence& sequence);
  [[nodiscard]] std::vector<ScheduledChunk> share_rows() const;
  void add_drafts(std::span<ScheduledChunk> chunks);
  void judge_draft(Sequence& sequence);
  void hold_saved_pages(Sequence& sequence);

  Queue& queue_of(const Sequence& sequence) { return sequence.capture ? waiting_to_capture_ : waiting_plain_; }
  [[nodiscard]] bool uses_cache(const Sequence& sequence) const { return limits_.caches_prefixes && !sequence.replay; }
  [[nodiscard]] int64_t missing_pages(const Sequence& sequence) const;
  [[nodiscard]] std::span<const int32_t> page_tokens(const Sequence& sequence, int64_t index) const;
  /// The pages after its own cached ones that it can use.
  [[nodiscard]] std::vector<int32_t> find_cached_pages(const Sequence& sequence) const;
  /// Returns the number of pages that it had in the cache before.
  int64_t hold_cached_pages(Sequence& sequence);
  void skip_cached_pages(Sequence& sequence, int64_t first);
  void count_shared_capture(Sequence& sequence, int64_t index) const;
  void restore_state(CacheAllocation& place, std::optional<int32_t> page);
  void ask_for_state_copies(const ScheduledChunk& chunk);
  void keep_state_copy(CacheAllocation& place, bool page_was_cached);
  void release_pages(Sequence& sequence);

  [[nodiscard]] int64_t rows_in_pages(const Sequence& sequence) const;
  bool trim_captures_for(const Sequence& sequence);
  bool clear_newest_waiting_capture(const Sequence& kept);
  [[nodiscard]] int64_t reserved_capture_bytes(const Sequence* except = nullptr) const;

  Limits limits_;
  CopySlot copy_slot_;
  SavedPrefixes* saved_;
  PrefixCache cache_;
  Queue waiting_plain_;
  Queue waiting_to_capture_;
  Queue running_;
  int64_t preemptions_ = 0;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t verify_steps_ = 0;
  int64_t draft_tokens_ = 0;
  int64_t accepted_tokens_ = 0;
};

}  // namespace fulmen
