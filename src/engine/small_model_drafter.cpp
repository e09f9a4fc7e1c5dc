#include <algorithm>

#include "base/memory.h"
#include "engine/model_drafter.h"

namespace fulmen {
namespace {

/// A smaller model. It runs a request's tokens only once a draft is wanted, so it costs nothing while none is.
class SmallModelDrafter final : public ModelDrafter {
 public:
  SmallModelDrafter(const Setup& setup, Stage& stage)
      : ModelDrafter(setup, stage), stamps_(4 * setup.capacity.tokens) {}

  void draft(const FinishedPass& /*pass*/, std::vector<DraftWish> wishes, DraftPolicy& policy,
             const Poll& poll) override {
    for (DraftWish& wish : wishes)
      wish.tokens = std::min(wish.tokens, resolved().context_length - std::ssize(wish.sequence->tokens()));
    std::erase_if(wishes, [](const DraftWish& wish) { return wish.tokens <= 0; });
    if (!worth_drafting(wishes, policy)) return;
    std::erase_if(wishes, [&](const DraftWish& wish) { return !catch_up(*wish.sequence, policy, poll); });
    if (wishes.empty()) return;

    const Clock::time_point start = Clock::now();
    int64_t passes = 0;
    for (; !wishes.empty(); ++passes) {
      ScheduledBatch work = passes == 0 ? latest_tokens(wishes) : next_guesses(wishes, 0);
      run_and_stamp(work, wishes, policy, poll);
    }
    policy.observe_drafting(passes, seconds_since(start));
  }

 private:
  /// Calls visit(position, its stamp, what that should be) up to `end`, or until it returns false. A row's stamp is a
  /// hash of all that it was computed from, so it stays true whoever has had the page meanwhile.
  int64_t walk(const Sequence& sequence, int64_t end, const auto& visit) const {
    const int64_t page_size = resolved().format.page_size;
    auto hash = static_cast<uint64_t>(std::hash<std::string_view>()(sequence.cache_salt()));
    int64_t position = 0;
    for (const int32_t page : sequence.allocation.pages) {
      uint32_t* stamp = reinterpret_cast<uint32_t*>(stamps_.data()) + page * page_size;
      for (const int64_t stop = std::min(position + page_size, end); position < stop; ++position) {
        hash = (hash + sequence.token_at(position) + 1) * 0x9E3779B97F4A7C15;
        hash ^= hash >> 32;
        if (!visit(position, *stamp++, static_cast<uint32_t>(hash) | 1)) return position;
      }
    }
    return position;
  }

  /// Its last token always runs, for the logits.
  [[nodiscard]] int64_t cached_rows(const Sequence& sequence) const {
    return walk(sequence, std::ssize(sequence.tokens()) - 1,
                [](int64_t, uint32_t stamp, uint32_t wanted) { return stamp == wanted; });
  }

  /// Runs all but its last two tokens, unless that would cost more than drafts can save.
  bool catch_up(Sequence& sequence, const DraftPolicy& policy, const Poll& poll) {
    const int64_t end = std::ssize(sequence.tokens()) - most_latest_rows();
    for (int64_t first = cached_rows(sequence); first < end;) {
      if (static_cast<double>(end - first) * seconds_per_row_ > policy.most_gain(sequence.room_for_draft()))
        return false;
      const int64_t rows = std::min(end - first, resolved().step_rows);
      ScheduledBatch work = empty_batch(ceil_div(first + rows, resolved().format.page_size));
      add_rows(work, sequence, sequence.allocation.pages, {{0, rows}, first, 0, {}}, 0);
      const Clock::time_point start = Clock::now();
      stamp(sequence, work.batch.requests[0], false);
      ChoiceRecorder recorder = stage().recorder(work, poll);
      stage().run(work, recorder, {}, [](const Pass&) {});
      stamp(sequence, work.batch.requests[0], true);
      if (rows >= kLeastTimedRows) seconds_per_row_ = seconds_since(start) / static_cast<double>(rows);
      first += rows;
    }
    return true;
  }

  /// After a draft that was accepted whole, two tokens are new to it.
  [[nodiscard]] int64_t most_latest_rows() const {
    return std::min<int64_t>(resolved().step_rows / resolved().max_running, 2);
  }

  [[nodiscard]] ScheduledBatch latest_tokens(std::span<const DraftWish> wishes) const {
    ScheduledBatch work = empty_batch(widest_table(wishes));
    for (const DraftWish& wish : wishes) {
      const Sequence& sequence = *wish.sequence;
      const int64_t size = std::ssize(sequence.tokens());
      const int64_t first = std::max(cached_rows(sequence), size - most_latest_rows());
      add_rows(work, sequence, sequence.allocation.pages, {{0, size - first}, first, 0, {}}, 0);
      work.batch.logit_rows.push_back(static_cast<int32_t>(work.batch.rows() - 1));
    }
    return work;
  }

  void stamp(const Sequence& sequence, const BatchRequest& request, bool is_written) const {
    walk(sequence, request.first_position + request.rows.count, [&](int64_t position, uint32_t& own, uint32_t wanted) {
      if (position >= request.first_position) own = is_written ? wanted : 0;
      return true;
    });
  }

  void run_and_stamp(ScheduledBatch& work, std::vector<DraftWish>& wishes, const DraftPolicy& policy,
                     const Poll& poll) {
    const std::vector<DraftWish> all = wishes;
    const auto stamp_all = [&](bool is_written) {
      for (std::size_t i = 0; i < all.size(); ++i) stamp(*all[i].sequence, work.batch.requests[i], is_written);
    };
    stamp_all(false);  // the poll may break the pass off
    run(work, {}, wishes, policy, poll, [](const Pass&, std::span<const int32_t>) {});
    stamp_all(true);
  }

  static constexpr int64_t kLeastTimedRows = 32;

  Buffer stamps_;  ///< one for each row of the caches
  double seconds_per_row_ = 0;
};

}  // namespace

std::unique_ptr<Drafter> make_small_model_drafter(const Setup& setup, Stage& stage) {
  return std::make_unique<SmallModelDrafter>(setup, stage);
}

}  // namespace fulmen
