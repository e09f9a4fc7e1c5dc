#include <algorithm>

#include "base/memory.h"
#include "engine/model_drafter.h"

namespace fulmen {
namespace {

/// The model's own draft layer. Its row t is made from the model's state after token t, and from token t + 1, so it
/// follows every pass.
class LayerDrafter final : public ModelDrafter {
 public:
  LayerDrafter(const Setup& setup, Stage& stage)
      : ModelDrafter(setup, stage),
        width_(resolved().model.residual_width()),
        states_(4 * setup.run.draft_state_values()),
        shares_selection_(resolved().model.draft_shares_selection) {}

  void keep_states(std::span<const float> states) override { std::ranges::copy(states, state(0)); }
  [[nodiscard]] int64_t state_bytes() const override { return states_.size(); }

  void draft(const FinishedPass& pass, std::vector<DraftWish> wishes, DraftPolicy& policy,
             const Poll& /*poll*/) override {
    if (!worth_drafting(wishes, policy)) wishes.clear();
    ScheduledBatch work = accepted_rows(pass, wishes);
    if (work.batch.rows() == 0) return;
    const Clock::time_point start = Clock::now();
    const bool drafts = !wishes.empty();
    const Poll never;  // it is short, and the pages that it leaves unfinished may be cached already
    std::vector<int32_t> selected;
    int64_t passes = 0;
    do {
      if (passes++ > 0) work = next_guesses(wishes, 1);
      if (!selected.empty()) work.indexer_chunk_size = 0;
      const Handover handover = {{state(0), state(work.batch.rows())}, selected};
      run(work, handover, wishes, policy, never, [&](const Pass& done, std::span<const int32_t> rows) {
        const Temporaries scope(done);
        gather(stage().states(work, done).data(), rows, width_, state(0));
        if (!shares_selection_) return;
        const int64_t width = resolved().model.indexer.selection_width();
        const int32_t* all = done.download(done.selected, work.batch.rows() * width);
        done.backend.wait();
        selected.resize(rows.size() * width);
        gather(all, rows, width, selected.data());
      });
    } while (!wishes.empty());
    if (drafts && std::ranges::all_of(pass.chunks, &ScheduledChunk::decodes))
      policy.observe_drafting(passes, seconds_since(start));
  }

 private:
  [[nodiscard]] float* state(int64_t row) const { return reinterpret_cast<float*>(states_.data()) + row * width_; }

  template <class T>
  static void gather(const T* source, std::span<const int32_t> rows, int64_t width, T* target) {
    for (const int64_t row : rows) target = std::copy_n(source + row * width, width, target);
  }

  /// In the pages that the pass had: a request that has ended, or found its page in the cache, has others by now.
  [[nodiscard]] ScheduledBatch accepted_rows(const FinishedPass& pass, std::span<const DraftWish> wishes) const {
    const int64_t table_width = pass.batch.table_width;
    ScheduledBatch work = empty_batch(table_width);
    auto wish = wishes.begin();
    for (std::size_t i = 0; i < pass.chunks.size(); ++i) {
      if (pass.taken_rows[i] == 0) continue;
      BatchRequest request = pass.batch.requests[i];
      request.rows.count = pass.taken_rows[i];
      std::erase_if(request.copies,
                    [&](const StateCopy& copy) { return copy.length > request.first_position + request.rows.count; });
      if (request.rows.first > work.batch.rows())
        std::copy(state(request.rows.first), state(request.rows.end()), state(work.batch.rows()));
      const Sequence& sequence = *pass.chunks[i].sequence;
      add_rows(work, sequence, std::span(pass.batch.pages).subspan(i * table_width, table_width), std::move(request),
               1);
      if (wish == wishes.end() || wish->sequence != &sequence) continue;
      work.batch.logit_rows.push_back(static_cast<int32_t>(work.batch.rows() - 1));
      ++wish;
    }
    return work;
  }

  int64_t width_;
  Buffer states_;
  bool shares_selection_;
};

}  // namespace

std::unique_ptr<Drafter> make_layer_drafter(const Setup& setup, Stage& stage) {
  return std::make_unique<LayerDrafter>(setup, stage);
}

}  // namespace fulmen
