#include "engine/drafter.h"

namespace fulmen {
namespace {

/// Even a guess that was not verified meets the true token, if all before it were accepted.
void judge_guesses(const Sequence& sequence, DraftPolicy& policy) {
  const Draft& draft = sequence.allocation.draft;
  const std::span<const int32_t> drawn = sequence.tokens().subspan(draft.first_position);
  for (std::size_t i = 0; i < std::min(drawn.size(), draft.guesses.size()); ++i) {
    policy.observe_guess(draft.guesses[i].confidence, draft.guesses[i].token == drawn[i]);
  }
}

void observe_step(const FinishedPass& pass, DraftPolicy& policy) {
  DraftPolicy::Batch batch = {std::ssize(pass.chunks)};
  int64_t accepted = 0;
  for (std::size_t i = 0; i < pass.chunks.size(); ++i) {
    if (pass.taken_rows[i] == 0 || !pass.chunks[i].decodes) return;
    batch.tokens += pass.chunks[i].first_position;
    accepted += pass.taken_rows[i] - 1;
  }
  policy.observe_step(batch, pass.batch.rows() - batch.requests, accepted, pass.seconds);
}

}  // namespace

bool add_guess(DraftWish& wish, Guess guess, const DraftPolicy& policy) {
  Draft& draft = wish.sequence->allocation.draft;
  draft.guesses.push_back(guess);
  wish.chance *= policy.odds(guess.confidence);
  return policy.worth_verifying(wish.chance) && ++draft.worth_verifying < wish.tokens;
}

void speculate(const FinishedPass& pass, int64_t most_tokens, Drafter& drafter, DraftPolicy& policy,
               Scheduler& scheduler, const std::function<void()>& poll) {
  observe_step(pass, policy);
  std::vector<DraftWish> wishes;
  DraftPolicy::Batch next;
  for (std::size_t i = 0; i < pass.chunks.size(); ++i) {
    if (pass.taken_rows[i] == 0) continue;
    Sequence& sequence = *pass.chunks[i].sequence;
    if (sequence.finished() || !sequence.is_decoding() || sequence.unscheduled_rows() == 0) continue;
    judge_guesses(sequence, policy);
    sequence.allocation.draft = {std::ssize(sequence.tokens())};
    wishes.push_back({&sequence, std::min(most_tokens, sequence.room_for_draft())});
    ++next.requests;
    next.tokens += sequence.allocation.rows;
  }
  for (DraftWish& wish : wishes)
    wish.tokens = scheduler.make_room_for_draft(*wish.sequence, std::min(wish.tokens, policy.most_tokens(next)));
  std::erase_if(wishes, [](const DraftWish& wish) { return wish.tokens == 0; });
  drafter.draft(pass, std::move(wishes), policy, poll);
}

}  // namespace fulmen
