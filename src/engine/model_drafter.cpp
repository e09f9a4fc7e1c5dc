#include "engine/model_drafter.h"

#include <algorithm>
#include <cmath>

namespace fulmen {
namespace {

/// Its confidence is the probability that the drafter gives it.
Guess likeliest(std::span<const float> logits) {
  constexpr float kNegligible = 10;
  const auto best = std::ranges::max_element(logits);
  float total = 0;
  for (const float logit : logits) {
    if (logit > *best - kNegligible) total += std::exp(logit - *best);
  }
  const float scaled = total >= 1 ? DraftPolicy::kClasses / total : 0;  // it is not, if a logit is NaN
  return {static_cast<int32_t>(best - logits.begin()),
          std::min(static_cast<int32_t>(scaled), DraftPolicy::kClasses - 1)};
}

void report(Sequence& sequence, std::span<const float> logits) {
  if (!sequence.wants_draft_logits()) return;
  const Draft& draft = sequence.allocation.draft;
  sequence.output.draft_logits.push_back(
      {draft.first_position, std::ssize(draft.guesses), {logits.begin(), logits.end()}});
}

}  // namespace

ScheduledBatch ModelDrafter::empty_batch(int64_t table_width) const {
  const int64_t keys = table_width * run_.format.page_size / run_.model.indexer.compression;
  return {.batch = {.table_width = table_width},
          .indexer_chunk_size = select_indexer_chunk_size(run_.indexer_max_chunk_size, keys)};
}

void ModelDrafter::add_rows(ScheduledBatch& work, const Sequence& sequence, std::span<const int32_t> pages,
                            BatchRequest request, int64_t shift) const {
  Batch& batch = work.batch;
  request.rows.first = batch.rows();
  for (int64_t position = request.first_position; position < request.first_position + request.rows.count; ++position) {
    // A prompt that gets no reply has no token after its last, and a padded vocabulary may be larger than the
    // drafter's.
    const bool is_known =
        position + shift < std::ssize(sequence.tokens()) + std::ssize(sequence.allocation.draft.guesses);
    const int32_t token = is_known ? sequence.token_at(position + shift) : 0;
    batch.tokens.push_back(token < vocab_size_ ? token : 0);
  }
  const auto used = std::min(std::ssize(pages), batch.table_width);
  batch.pages.insert(batch.pages.end(), pages.begin(), pages.begin() + used);
  batch.pages.resize(batch.pages.size() + batch.table_width - used, -1);
  batch.requests.push_back(std::move(request));
  work.choices.push_back({});
}

void ModelDrafter::run(ScheduledBatch& work, Handover handover, std::vector<DraftWish>& wishes,
                       const DraftPolicy& policy, const Poll& poll,
                       FunctionRef<void(const Pass&, std::span<const int32_t>)> then) {
  std::vector<DraftWish> growing;
  std::vector<int32_t> rows;
  ChoiceRecorder recorder = stage_.recorder(work, poll);
  stage_.run(work, recorder, handover, [&](const Pass& pass) {
    std::size_t next = 0;
    stage_.predict(work, pass, [&](std::span<float> logits) {
      for (; !logits.empty(); logits = logits.subspan(run_.model.vocab_size), ++next) {
        DraftWish& wish = wishes[next];
        report(*wish.sequence, logits.first(vocab_size_));
        if (!add_guess(wish, likeliest(logits.first(vocab_size_)), policy)) continue;
        growing.push_back(wish);
        rows.push_back(work.batch.logit_rows[next]);
      }
    });
    if (!worth_drafting(growing, policy)) growing.clear();
    if (!growing.empty()) then(pass, rows);
  });
  wishes = std::move(growing);
}

ScheduledBatch ModelDrafter::next_guesses(std::span<const DraftWish> wishes, int64_t shift) const {
  ScheduledBatch work = empty_batch(widest_table(wishes));
  for (const DraftWish& wish : wishes) {
    const CacheAllocation& place = wish.sequence->allocation;
    const int64_t position = place.draft.first_position + std::ssize(place.draft.guesses) - 1 - shift;
    work.batch.logit_rows.push_back(static_cast<int32_t>(work.batch.rows()));
    add_rows(work, *wish.sequence, place.pages, {{0, 1}, position, place.slot.value_or(0), {}}, shift);
  }
  return work;
}

bool ModelDrafter::worth_drafting(std::span<const DraftWish> wishes, const DraftPolicy& policy) {
  double chances = 0;
  for (const DraftWish& wish : wishes) chances += wish.chance;
  return !wishes.empty() && policy.worth_drafting(chances, std::ssize(wishes));
}

int64_t ModelDrafter::widest_table(std::span<const DraftWish> wishes) const {
  int64_t width = 0;
  for (const DraftWish& wish : wishes) width = std::max(width, std::ssize(wish.sequence->allocation.pages));
  return std::min(width, run_.table_width);
}

}  // namespace fulmen
