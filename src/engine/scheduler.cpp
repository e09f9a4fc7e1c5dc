#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace fulmen {
namespace {

bool is_older(const Sequence* a, const Sequence* b) { return a->id < b->id; }
bool captures(const Sequence* sequence) { return sequence->capture.has_value(); }

/// Of `bytes` for its capture, those that the prefix cache does not count.
int64_t unshared(const Sequence& sequence, int64_t bytes) {
  return std::max<int64_t>(bytes - sequence.allocation.shared_capture_bytes, 0);
}

void move_in_order(std::list<Sequence*>& from, std::list<Sequence*>::iterator which, std::list<Sequence*>& to) {
  std::list<Sequence*> moving;
  moving.splice(moving.end(), from, which);
  to.merge(moving, is_older);
}

}  // namespace

void Scheduler::add(Sequence& sequence) {
  queue_of(sequence).push_back(&sequence);
  sequence.queued = true;
}

void Scheduler::remove(Sequence& sequence) {
  // The queue may hold a whole batch, so it is searched last, and only as far as needed.
  if (std::exchange(sequence.queued, false) && running_.remove(&sequence) == 0) {
    Queue& queue = queue_of(sequence);
    queue.erase(std::ranges::find(queue, &sequence));
  }
  release_pages(sequence);
}

std::vector<ScheduledChunk> Scheduler::next_chunks() {
  try {
    return place_and_share();
  } catch (...) {
    preempt_all();  // any request may be half placed
    throw;
  }
}

std::vector<ScheduledChunk> Scheduler::place_and_share() {
  // A request that started beside another with the same prefix catches up as that one's pages arrive.
  for (Sequence* sequence : running_) {
    const CacheAllocation& place = sequence->allocation;
    if (place.next_row() == place.rows) skip_cached_pages(*sequence, hold_cached_pages(*sequence));
  }
  grow_running();
  admit_waiting();
  std::vector<ScheduledChunk> chunks = share_rows();
  std::erase_if(chunks, [](const ScheduledChunk& chunk) { return chunk.rows == 0; });
  if (limits_.speculates) add_drafts(chunks);
  for (ScheduledChunk& chunk : chunks) {
    CacheAllocation& place = chunk.sequence->allocation;
    if (!place.lease) place.lease = std::make_shared<int>();
    chunk.lease = place.lease;
    place.scheduled_rows = chunk.first_position + chunk.rows;
  }
  for (const ScheduledChunk& chunk : chunks) ask_for_state_copies(chunk);
  return chunks;
}

void Scheduler::grow_running() {
  for (auto current = running_.begin(); current != running_.end();) {
    const auto victim = grow(**current);
    if (victim == running_.end() || victim == current) ++current;
    if (victim != running_.end()) preempt(victim);
  }
}

Scheduler::Queue::iterator Scheduler::grow(Sequence& sequence) {
  while (missing_pages(sequence) > 0) {
    if (cache_.available() == 0) return std::prev(running_.end());
    add_page(sequence.allocation);
  }
  if (!sequence.capture || sequence.capture->has_reserved(rows_in_pages(sequence))) return running_.end();
  while (!trim_captures_for(sequence)) {
    if (!clear_newest_waiting_capture(sequence))
      return std::prev(std::find_if(running_.rbegin(), running_.rend(), captures).base());
  }
  sequence.capture->reserve(rows_in_pages(sequence));
  return running_.end();
}

void Scheduler::add_page(CacheAllocation& place) {
  make_room(place.pages);
  place.pages.push_back(cache_.take());
}

void Scheduler::preempt(Queue::iterator running) {
  Sequence& sequence = **running;
  release_pages(sequence);
  move_in_order(running_, running, queue_of(sequence));
  ++sequence.output.preemptions;
  ++preemptions_;
  fit_waiting_capture(sequence);
}

/// Without pages it shares nothing. It keeps its rows while there is room, so that an abort can still return them.
void Scheduler::fit_waiting_capture(Sequence& sequence) {
  if (sequence.capture && !cache_.trim_captures(limits_.capture_bytes - reserved_capture_bytes()))
    sequence.capture->clear();
}

void Scheduler::preempt_all() {
  for (const Queue* queue : {&waiting_plain_, &waiting_to_capture_}) {
    if (queue->empty()) continue;
    release_pages(*queue->front());
    fit_waiting_capture(*queue->front());
  }
  while (!running_.empty()) preempt(std::prev(running_.end()));
}

void Scheduler::interrupted() {
  if (limits_.slots > 0) preempt_all();
  for (Sequence* sequence : running_) {
    sequence->allocation.scheduled_rows = 0;
    sequence->allocation.lease.reset();
    sequence->allocation.draft = {};
  }
}

void Scheduler::admit_waiting() {
  for (bool may_capture = true; std::ssize(running_) < limits_.max_running;) {
    const bool capture_is_next =
        may_capture && !waiting_to_capture_.empty() &&
        (waiting_plain_.empty() || is_older(waiting_to_capture_.front(), waiting_plain_.front()));
    Queue& queue = capture_is_next ? waiting_to_capture_ : waiting_plain_;
    const Room room = queue.empty() ? Room::no_pages : admit(*queue.front());
    if (room == Room::no_pages) return;
    if (room == Room::found) move_in_order(queue, queue.begin(), running_);
    if (room == Room::no_capture_memory) may_capture = false;
  }
}

Scheduler::Room Scheduler::admit(Sequence& sequence) {
  Room room = find_room(sequence);
  if (room == Room::no_capture_memory && std::ranges::none_of(running_, captures)) {
    // No running request will free any, so those that wait behind it give way, and then the cache.
    while (room == Room::no_capture_memory && clear_newest_waiting_capture(sequence)) room = find_room(sequence);
    if (room == Room::no_capture_memory && sequence.capture) {
      cache_.evict_captures(limits_.capture_bytes - sequence.capture->bytes_until(rows_in_pages(sequence)));
      room = find_room(sequence);
    }
  }
  if (room != Room::found) return room;
  if (!sequence.started) prompt_tokens_ += sequence.output.prompt_tokens;
  sequence.started = true;
  if (saved_ != nullptr && uses_cache(sequence)) hold_saved_pages(sequence);
  if (sequence.capture) sequence.capture->reserve(rows_in_pages(sequence));
  skip_cached_pages(sequence, 0);
  while (missing_pages(sequence) > 0) add_page(sequence.allocation);
  return room;
}

/// Holds its cached prefix if there is room for the rest of it, and otherwise nothing.
Scheduler::Room Scheduler::find_room(Sequence& sequence) {
  // A spare page for each request that may yet need one, or the newcomer would be preempted at once.
  const int64_t spare = std::ranges::count_if(running_, [&](const Sequence* other) {
    return other->most_rows() > std::ssize(other->allocation.pages) * limits_.page_size;
  });
  hold_cached_pages(sequence);
  const bool has_pages =
      missing_pages(sequence) + spare <= cache_.available() && (limits_.slots == 0 || cache_.available_slots() > 0);
  const Room room = !trim_captures_for(sequence) ? Room::no_capture_memory : has_pages ? Room::found : Room::no_pages;
  if (room != Room::found) release_pages(sequence);
  return room;
}

/// Half of the chunk goes to the oldest prompt and the rest to the shortest, so that neither kind starves the other.
std::vector<ScheduledChunk> Scheduler::share_rows() const {
  std::vector<ScheduledChunk> chunks;
  for (Sequence* sequence : running_) {
    if (sequence->unscheduled_rows() > 0) chunks.push_back({sequence, sequence->allocation.next_row(), 0});
  }
  std::vector<ScheduledChunk*> prompts;
  const int64_t most_decoding = ceil_div(std::ranges::count_if(running_, &Sequence::is_decoding), limits_.passes);
  int64_t decoding = 0;
  for (ScheduledChunk& chunk : chunks) {
    if (!chunk.sequence->is_decoding()) {
      prompts.push_back(&chunk);
    } else if (decoding < most_decoding) {
      chunk.rows = 1;
      chunk.decodes = true;
      ++decoding;
    }
  }
  if (prompts.empty()) return chunks;

  int64_t budget = std::min(limits_.chunk_rows, limits_.step_rows - decoding);
  const auto left = [](const ScheduledChunk* chunk) { return chunk->sequence->unscheduled_rows() - chunk->rows; };
  const auto give = [&](ScheduledChunk* chunk, int64_t most) {
    const int64_t count = std::min(left(chunk), most);
    chunk->rows += count;
    budget -= count;
  };
  give(prompts[0], ceil_div(budget, 2));
  std::ranges::stable_sort(prompts, {}, left);
  for (ScheduledChunk* chunk : prompts) give(chunk, budget);
  return chunks;
}

void Scheduler::advanced(Sequence& sequence) {
  CacheAllocation& place = sequence.allocation;
  for (; uses_cache(sequence) && place.cached_pages < place.rows / limits_.page_size; ++place.cached_pages) {
    const int64_t index = place.cached_pages;
    int32_t& page = place.pages[index];
    const int32_t own = std::exchange(
        page, cache_.publish(place.last_cached_page(), sequence.cache_salt(), page_tokens(sequence, index), page));
    keep_state_copy(place, page != own);
    if (!sequence.capture || !sequence.capture->block(index)) continue;
    cache_.attach(page, sequence.capture->block(index));
    sequence.capture->share(index, cache_.capture(page));
    count_shared_capture(sequence, index);
  }
  if (place.draft.unjudged > 0) judge_draft(sequence);
  if (sequence.finished()) remove(sequence);
}

/// It has room for all its pages, so those from the disk take none from another request.
void Scheduler::hold_saved_pages(Sequence& sequence) {
  const std::vector<int32_t> restored = saved_->restore(sequence, cache_);
  const auto release = [&] {
    for (auto page = restored.rbegin(); page != restored.rend(); ++page) cache_.release(*page);
  };
  try {
    hold_cached_pages(sequence);
  } catch (...) {
    release();
    throw;
  }
  release();
  trim_captures_for(sequence);
}

void Scheduler::save(Sequence& sequence, bool has_ended) {
  if (saved_ != nullptr && uses_cache(sequence)) saved_->save(sequence, cache_, has_ended);
}

std::vector<int32_t> Scheduler::find_cached_pages(const Sequence& sequence) const {
  const CacheAllocation& place = sequence.allocation;
  const int64_t end = uses_cache(sequence) ? sequence.skippable_rows() / limits_.page_size : 0;
  std::vector<int32_t> pages;
  for (int64_t index = place.cached_pages; index < end; ++index) {
    const std::optional<int32_t> page = cache_.find(pages.empty() ? place.last_cached_page() : pages.back(),
                                                    sequence.cache_salt(), page_tokens(sequence, index));
    if (!page) break;
    // A page that was computed without capture is computed again, so only requests that ask pay for it.
    const std::optional<Capture>& capture = sequence.capture;
    if (capture && capture->wants(index) && !capture->block(index) && !cache_.capture(*page)) break;
    pages.push_back(*page);
  }
  while (limits_.slots > 0 && !pages.empty() && !cache_.state(pages.back())) pages.pop_back();
  return pages;
}

int64_t Scheduler::hold_cached_pages(Sequence& sequence) {
  CacheAllocation& place = sequence.allocation;
  const int64_t before = place.cached_pages;
  const std::vector<int32_t> found = find_cached_pages(sequence);
  make_room(place.pages, found.size());
  for (const int32_t page : found) {
    const int64_t index = place.cached_pages++;
    cache_.hold(page);
    if (index < std::ssize(place.pages)) {
      cache_.release(std::exchange(place.pages[index], page));
    } else {
      place.pages.push_back(page);
    }
    count_shared_capture(sequence, index);
  }
  return before;
}

void Scheduler::skip_cached_pages(Sequence& sequence, int64_t first) {
  CacheAllocation& place = sequence.allocation;
  const bool hit = first < place.cached_pages;
  if (limits_.slots > 0) restore_state(place, hit ? std::optional(place.last_cached_page()) : std::nullopt);
  if (!hit) return;
  for (int64_t index = first; sequence.capture && index < place.cached_pages; ++index) {
    const PrefixCache::Block& block = cache_.capture(place.pages[index]);
    if (block && sequence.capture->wants(index)) sequence.capture->share(index, block);
  }
  cached_tokens_ += sequence.skip_to(place.cached_pages * limits_.page_size);
}

/// Gives it a slot if it has none, with the state after `page` if that is given.
void Scheduler::restore_state(CacheAllocation& place, std::optional<int32_t> page) {
  const std::optional<int32_t> source = page ? cache_.state(*page) : std::nullopt;
  if (page) cache_.favour_state(*page);
  if (!place.slot) place.slot = cache_.take_slot();
  if (source) copy_slot_(*source, *place.slot);
}

/// At each page's end, as far as the slots go.
void Scheduler::ask_for_state_copies(const ScheduledChunk& chunk) {
  if (!uses_cache(*chunk.sequence)) return;
  const int64_t end = (chunk.first_position + chunk.rows) / limits_.page_size * limits_.page_size;
  std::vector<StateCopy>& copies = chunk.sequence->allocation.copies;
  make_room(copies, ceil_div(chunk.rows, limits_.page_size));
  auto place = copies.begin();
  for (int64_t length = end; length > chunk.first_position && cache_.available_slots() > 0;
       length -= limits_.page_size) {
    place = copies.insert(place, {length, cache_.take_slot()}) + 1;
  }
}

/// For the page that it has just published. When slots run short, the copies worth most are a request's last, and
/// those on pages that a second request came to.
void Scheduler::keep_state_copy(CacheAllocation& place, bool page_was_cached) {
  const int64_t index = place.cached_pages;
  if (place.copies.empty() || place.copies.back().length != (index + 1) * limits_.page_size) return;
  cache_.attach_state(place.pages[index], place.copies.back().slot);
  place.copies.pop_back();
  if (page_was_cached) cache_.favour_state(place.pages[index]);
  if (index > 0) cache_.demote_state(place.pages[index - 1]);
}

void Scheduler::count_shared_capture(Sequence& sequence, int64_t index) const {
  const PrefixCache::Block& block = cache_.capture(sequence.allocation.pages[index]);
  if (block && sequence.capture && sequence.capture->wants(index)) {
    sequence.allocation.shared_capture_bytes += block->memory_bytes();
  }
}

void Scheduler::release_pages(Sequence& sequence) {
  const CacheAllocation place = std::exchange(sequence.allocation, {});
  for (auto page = place.pages.rbegin(); page != place.pages.rend(); ++page) cache_.release(*page);
  for (const StateCopy& copy : place.copies) cache_.release_slot(copy.slot);
  if (place.slot) cache_.release_slot(*place.slot);
}

int64_t Scheduler::missing_pages(const Sequence& sequence) const {
  return ceil_div(std::ssize(sequence.tokens()), limits_.page_size) - std::ssize(sequence.allocation.pages);
}

std::span<const int32_t> Scheduler::page_tokens(const Sequence& sequence, int64_t index) const {
  return sequence.tokens().subspan(index * limits_.page_size, limits_.page_size);
}

/// Its rows once the pages that it has or needs now are full.
int64_t Scheduler::rows_in_pages(const Sequence& sequence) const {
  return (std::ssize(sequence.allocation.pages) + std::max<int64_t>(missing_pages(sequence), 0)) * limits_.page_size;
}

bool Scheduler::trim_captures_for(const Sequence& sequence) {
  if (!sequence.capture) return true;
  const int64_t own = unshared(sequence, sequence.capture->bytes_until(rows_in_pages(sequence)));
  return cache_.trim_captures(limits_.capture_bytes - reserved_capture_bytes(&sequence) - own);
}

bool Scheduler::clear_newest_waiting_capture(const Sequence& kept) {
  Capture* newest = nullptr;
  for (Sequence* sequence : waiting_to_capture_) {
    if (!sequence->started) break;
    if (sequence != &kept && sequence->capture && sequence->capture->reserved_bytes() > 0) newest = &*sequence->capture;
  }
  if (newest != nullptr) newest->clear();
  return newest != nullptr;
}

/// What running and preempted requests may hold, besides what the prefix cache counts.
int64_t Scheduler::reserved_capture_bytes(const Sequence* except) const {
  int64_t bytes = 0;
  for (const Queue* queue : {&running_, &waiting_to_capture_}) {
    for (const Sequence* sequence : *queue) {
      if (!sequence->started) break;  // the preempted come first
      if (sequence != except && sequence->capture) bytes += unshared(*sequence, sequence->capture->reserved_bytes());
    }
  }
  return bytes;
}

bool Scheduler::flush() {
  if (!running_.empty() || !waiting_plain_.empty() || !waiting_to_capture_.empty()) return false;
  cache_.flush();
  return true;
}

void Scheduler::drop_all_pages() {
  preempt_all();
  cache_.flush();
}

void Scheduler::report(EngineStats& stats) const {
  stats.free_pages = cache_.available();
  stats.total_pages = cache_.total();
  stats.cached_pages = cache_.cached();
  stats.free_slots = cache_.available_slots();
  stats.total_slots = cache_.total_slots();
  stats.running_requests = std::ssize(running_);
  stats.waiting_requests = std::ssize(waiting_plain_) + std::ssize(waiting_to_capture_);
  stats.prompt_tokens = prompt_tokens_;
  stats.cached_tokens = cached_tokens_;
  stats.preemptions = preemptions_;
  stats.restored_tokens = saved_ == nullptr ? 0 : saved_->restored_tokens();
  stats.verify_steps = verify_steps_;
  stats.draft_tokens = draft_tokens_;
  stats.accepted_tokens = accepted_tokens_;
  stats.capture_bytes = reserved_capture_bytes() + cache_.capture_bytes();
}

}  // namespace fulmen
