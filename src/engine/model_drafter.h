#pragma once

#include "engine/drafter.h"

namespace fulmen {

/// A drafter with a forward pass, whose caches are addressed by the main model's pages and slots.
class ModelDrafter : public Drafter {
 protected:
  using Clock = std::chrono::steady_clock;
  using Poll = std::function<void()>;

  ModelDrafter(const Setup& setup, Stage& stage)
      : stage_(stage),
        run_(stage.resolved()),
        vocab_size_(std::min(run_.model.vocab_size, setup.run.model.vocab_size)) {}

  /// `table_width` must cover all of its requests' rows.
  [[nodiscard]] ScheduledBatch empty_batch(int64_t table_width) const;
  /// Adds a request, whose row for position t takes the sequence's token t + `shift`.
  void add_rows(ScheduledBatch& work, const Sequence& sequence, std::span<const int32_t> pages, BatchRequest request,
                int64_t shift) const;
  /// One row for each wish: its latest guess.
  [[nodiscard]] ScheduledBatch next_guesses(std::span<const DraftWish> wishes, int64_t shift) const;
  /// Adds a guess for each wish, from the batch's logit_rows in turn, and keeps the wishes that should grow further.
  /// If there are any, `then` gets their rows.
  void run(ScheduledBatch& work, Handover handover, std::vector<DraftWish>& wishes, const DraftPolicy& policy,
           const Poll& poll, FunctionRef<void(const Pass&, std::span<const int32_t>)> then);

  static bool worth_drafting(std::span<const DraftWish> wishes, const DraftPolicy& policy);
  [[nodiscard]] int64_t widest_table(std::span<const DraftWish> wishes) const;
  [[nodiscard]] const Resolved& resolved() const { return run_; }
  [[nodiscard]] Stage& stage() const { return stage_; }

 private:
  Stage& stage_;
  const Resolved& run_;
  int64_t vocab_size_;
};

}  // namespace fulmen
