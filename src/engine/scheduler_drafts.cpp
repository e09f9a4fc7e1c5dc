// The scheduler's part in speculation. A draft's rows are written like any others, past the request's own. A rejected
// one is never counted, published or read, and the true token's row overwrites it.

#include <algorithm>

#include "engine/scheduler.h"

namespace fulmen {

int64_t Scheduler::make_room_for_draft(Sequence& sequence, int64_t tokens) {
  CacheAllocation& place = sequence.allocation;
  const auto room = [&] { return std::ssize(place.pages) * limits_.page_size - std::ssize(sequence.tokens()); };
  // Each running request may be about to need a page, and one that waits comes first too.
  const bool others_wait =
      std::ssize(running_) < limits_.max_running && !(waiting_plain_.empty() && waiting_to_capture_.empty());
  while (room() < tokens && !others_wait && cache_.available() > std::ssize(running_)) {
    add_page(place);
    if (!trim_captures_for(sequence)) {
      cache_.release(place.pages.back());
      place.pages.pop_back();
      break;
    }
    if (sequence.capture) sequence.capture->reserve(rows_in_pages(sequence));
  }
  return std::clamp<int64_t>(room(), 0, tokens);
}

void Scheduler::add_drafts(std::span<ScheduledChunk> chunks) {
  int64_t spare_rows = limits_.step_rows;
  for (const ScheduledChunk& chunk : chunks) spare_rows -= chunk.rows;
  for (ScheduledChunk& chunk : chunks) {
    Sequence& sequence = *chunk.sequence;
    if (!chunk.decodes) continue;
    Draft& draft = sequence.allocation.draft;
    const bool is_fresh = draft.first_position == std::ssize(sequence.tokens());
    draft.unjudged = is_fresh ? std::min(draft.worth_verifying, spare_rows) : 0;
    chunk.rows += draft.unjudged;
    spare_rows -= draft.unjudged;
    ++sequence.output.verify_steps;
    ++verify_steps_;
    sequence.output.draft_tokens += draft.unjudged;
    draft_tokens_ += draft.unjudged;
  }
}

/// It has just drawn the token that its next row took for granted.
void Scheduler::judge_draft(Sequence& sequence) {
  CacheAllocation& place = sequence.allocation;
  Draft& draft = place.draft;
  const int64_t index = std::ssize(sequence.tokens()) - 1 - draft.first_position;
  if (place.rows + 1 == std::ssize(sequence.tokens()) && draft.guesses[index].token == sequence.tokens().back()) {
    --draft.unjudged;
    ++sequence.output.accepted_tokens;
    ++accepted_tokens_;
    return;
  }
  draft.unjudged = 0;
  place.scheduled_rows = 0;
  place.lease.reset();
  for (const StateCopy& copy : place.copies) cache_.release_slot(copy.slot);
  place.copies.clear();
}

}  // namespace fulmen
