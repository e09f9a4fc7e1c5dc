#pragma once

#include <memory>
#include <span>

#include "base/digest.h"
#include "engine/capture.h"
#include "engine/prefix_cache.h"
#include "engine/replay.h"
#include "engine/setup.h"
#include "fulmen/request.h"

namespace fulmen {

/// So that the next `count` values can be added without a failure.
template <class T>
void make_room(std::vector<T>& values, std::size_t count = 1) {
  if (values.capacity() < values.size() + count) values.reserve(values.size() + values.size() / 2 + count);
}

struct Guess {
  int32_t token;
  int32_t confidence;  ///< a class, whose odds are learnt
};

/// The tokens that a request is expected to draw next.
struct Draft {
  int64_t first_position = 0;
  std::vector<Guess> guesses;
  int64_t worth_verifying = 0;  ///< leading guesses
  int64_t unjudged = 0;         ///< rows of a pass under way
};

/// A request's place in the caches, all of which a preemption takes away.
struct CacheAllocation {
  std::vector<int32_t> pages;
  int64_t rows = 0;            ///< that are in those pages
  int64_t scheduled_rows = 0;  ///< is above `rows` while a pass with more is under way
  std::shared_ptr<int> lease;  ///< such a pass counts only while this lasts
  int64_t cached_pages = 0;    ///< leading pages that the prefix cache knows
  int64_t shared_capture_bytes = 0;
  std::optional<int32_t> slot;    ///< where the model keeps state for each request
  std::vector<StateCopy> copies;  ///< that passes under way leave for the prefix cache, latest first
  Draft draft;

  [[nodiscard]] int64_t next_row() const { return std::max(rows, scheduled_rows); }
  [[nodiscard]] int32_t last_cached_page() const { return cached_pages == 0 ? kNoPage : pages[cached_pages - 1]; }
};

/// What one row's logits come to.
struct RowOutcome {
  enum class Fault : uint8_t { none, not_finite, out_of_memory, grammar };

  Fault fault = Fault::none;
  std::span<const float> logits;             ///< as they were, if the request returns them
  std::optional<int32_t> token;              ///< if one is drawn
  std::optional<PositionLogprobs> logprobs;  ///< of that, or of the prompt's next token
};

/// One request, from its checks to its last token.
class Sequence {
 public:
  /// Throws if the request could never run. The setup must outlive it.
  Sequence(Request request, const Setup& setup);
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  [[nodiscard]] bool finished() const { return output.finish != Finish::running; }
  /// The prompt, then the reply so far.
  [[nodiscard]] std::span<const int32_t> tokens() const { return tokens_; }
  [[nodiscard]] std::string_view cache_salt() const { return request_.cache_salt; }
  [[nodiscard]] bool belongs_to(const Setup& setup) const { return &setup == &setup_; }
  [[nodiscard]] int64_t most_new_tokens() const { return max_new_tokens_; }
  /// The most tokens that it can ever run through the model.
  [[nodiscard]] int64_t most_rows() const;
  [[nodiscard]] int64_t unscheduled_rows() const { return std::ssize(tokens_) - allocation.next_row(); }
  [[nodiscard]] bool is_decoding() const {
    return !output.output_ids.empty() && allocation.rows + 1 == std::ssize(tokens_);
  }

  /// The most tokens that it may draft now: no row may lie past its last.
  [[nodiscard]] int64_t room_for_draft() const {
    return replay ? 0 : max_new_tokens_ - 1 - std::ssize(output.output_ids);
  }
  /// Its own or its draft's.
  [[nodiscard]] int32_t token_at(int64_t position) const {
    const Draft& draft = allocation.draft;
    return position < std::ssize(tokens_) ? tokens_[position] : draft.guesses[position - draft.first_position].token;
  }
  [[nodiscard]] bool wants_draft_logits() const { return request_.return_draft_logits; }
  /// Whether some of its output has come from the weights.
  [[nodiscard]] bool has_results() const { return output.computed_tokens > (capture ? 0 : first_scored_row()); }

  /// The leading rows whose logits it has no more use for.
  [[nodiscard]] int64_t skippable_rows() const;
  /// Counts those before `rows` as run, and returns how many of them it had never run itself.
  int64_t skip_to(int64_t rows);

  [[nodiscard]] bool needs_logits(int64_t position) const;
  /// Asks the request's grammar what that row may draw. It comes before evaluate(), on the thread that steps.
  void consult_grammar(int64_t position);
  /// The costly part of taking a row that needs_logits(), which may overwrite them. It changes nothing else, so the
  /// rows of a step can be evaluated at once.
  [[nodiscard]] RowOutcome evaluate(int64_t position, std::span<float> logits, Executor* threads = nullptr) const;
  /// Counts the next row as run.
  void advance(RowOutcome outcome);
  /// Keeps the tokens that are whole, and drops the capture. It allocates nothing.
  void abort_for_memory();
  void abort(std::string error, AbortCause cause = AbortCause::engine);
  /// For a request whose rows have all been dropped, and that has no results.
  void restart() {
    output.computed_tokens = output.cached_tokens = saved_pages = 0;
    page_keys.clear();
  }
  /// Drops the reply's later tokens, as if it had been ended before they came. Returns their number.
  int64_t keep_only(int64_t new_tokens);
  /// Adds the captured rows that count, and hands the output over.
  Output take_output();

  Output output;
  CacheAllocation allocation;
  int64_t id = 0;       ///< a later request has a higher one
  bool queued = false;  ///< waiting or running
  bool started = false;
  std::optional<Capture> capture;
  std::optional<Replay> replay;
  std::vector<Digest> page_keys;  ///< under which its leading pages are saved
  int64_t saved_pages = 0;

 private:
  void check_prompt() const;
  void check_logprobs() const;
  void check_reply_size() const;
  [[nodiscard]] int64_t scored_prompt_tokens() const;
  [[nodiscard]] int64_t logprob_bytes(int64_t positions) const;
  void emit(int32_t next, std::optional<PositionLogprobs> logprobs);
  [[nodiscard]] int32_t draw(std::span<float> logits, Executor* threads) const;
  [[nodiscard]] int64_t first_scored_row() const;
  [[nodiscard]] PositionLogprobs logprobs(std::span<const float> logits, int32_t token) const;

  Request request_;
  const Setup& setup_;
  std::vector<int32_t> tokens_;
  int64_t max_new_tokens_ = 0;
  std::vector<int64_t> stop_tokens_;
  std::size_t tokens_in_grammar_ = 0;
  std::vector<uint8_t> mask_;
  std::optional<std::string> grammar_fault_;
};

}  // namespace fulmen
