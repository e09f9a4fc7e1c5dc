#include "engine/sequence.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/quantities.h"
#include "engine/sampler.h"
#include "formats/numbers.h"
#include "fulmen/engine.h"

namespace fulmen {
namespace {

/// As Python's objects and as JSON.
constexpr int64_t kLogprobBytes = 256;

int64_t token_limit(const Setup& setup) { return std::min(setup.run.context_length, setup.capacity.tokens); }

}  // namespace

Sequence::Sequence(Request request, const Setup& setup) : request_(std::move(request)), setup_(setup) {
  SamplingParams& sampling = request_.sampling;
  output.prompt_tokens = std::ssize(request_.input_ids);
  check_sampling(sampling, setup.run.model.vocab_size);
  check_prompt();
  tokens_.assign(request_.input_ids.begin(), request_.input_ids.end());
  request_.input_ids = std::vector<int64_t>();  // a long queue would hold three times the bytes
  max_new_tokens_ = std::min(sampling.max_new_tokens, token_limit(setup) - output.prompt_tokens);
  check_logprobs();
  if (!sampling.seed) sampling.seed = std::random_device()();
  stop_tokens_ = sampling.stop_token_ids;
  if (!sampling.ignore_eos) std::ranges::copy(setup.info.eos_token_ids, std::back_inserter(stop_tokens_));
  capture = Capture::for_request(request_, setup, output.prompt_tokens, most_rows());
  check_reply_size();
  replay = Replay::take_from(request_, tokens_, setup.run.trace_shape, most_rows(), stop_tokens_);
}

void Sequence::check_prompt() const {
  const int64_t size = output.prompt_tokens;
  if (size == 0) fail("the prompt is empty; give at least one token");
  const int64_t limit = token_limit(setup_);
  if (size + std::min<int64_t>(request_.sampling.max_new_tokens, 1) > limit) {
    const bool pool_binds = limit < setup_.run.context_length;
    fail("the prompt has ", size, " tokens, but ", pool_binds ? "max_total_tokens" : "context_length", " is ", limit,
         ", reply included; shorten the prompt",
         limit < setup_.run.model.longest_context() ? " or raise that setting" : "");
  }
  for (const int64_t token : request_.input_ids) {
    if (token < 0 || token >= setup_.run.model.vocab_size) {
      fail("the prompt holds token id ", token, ", but the model's ids run from 0 to ",
           setup_.run.model.vocab_size - 1);
    }
  }
}

void Sequence::check_logprobs() const {
  const int64_t vocab_size = setup_.run.model.vocab_size;
  check_range("logprob_start_len", request_.logprob_start_len, -1, output.prompt_tokens);
  check_range("top_logprobs_num", request_.top_logprobs_num, 0, vocab_size);
  check_range("the length of token_ids_logprob", std::ssize(request_.token_ids_logprob), 0, vocab_size);
  for (const int32_t token : request_.token_ids_logprob)
    check_range("an entry of token_ids_logprob", token, 0, vocab_size - 1);
  for (const auto& [name, given] : {std::pair("top_logprobs_num", request_.top_logprobs_num > 0),
                                    std::pair("token_ids_logprob", !request_.token_ids_logprob.empty()),
                                    std::pair("logprob_start_len", request_.logprob_start_len >= 0)}) {
    if (given && !request_.return_logprob) fail(name, " has no effect unless return_logprob is true; set that too");
  }
  if (request_.return_draft_logits && !setup_.run.draft)
    fail("return_draft_logits needs a drafter that has logits; set speculative_config.method to mtp or draft_model");
  const int64_t rows = (request_.return_logits ? most_rows() : 0) +
                       (request_.return_draft_logits ? max_new_tokens_ * setup_.run.speculation.tokens : 0);
  if (const int64_t bytes = 4 * rows * vocab_size; bytes > setup_.info.max_reply_bytes) {
    fail("returning the logits of ", rows, " tokens takes ", bytes,
         " bytes, over a quarter of this machine's memory; shorten the prompt or lower max_new_tokens");
  }
}

int64_t Sequence::logprob_bytes(int64_t positions) const {
  const int64_t each = 1 + request_.top_logprobs_num + std::ssize(request_.token_ids_logprob);
  return request_.return_logprob ? checked_product("the reply", positions, each * kLogprobBytes) : 0;
}

int64_t Sequence::scored_prompt_tokens() const {
  return request_.logprob_start_len < 0 ? 0
                                        : std::max<int64_t>(output.prompt_tokens - 1 - request_.logprob_start_len, 0);
}

/// Most replies stop long before max_new_tokens, so their own log-probabilities are counted as they come.
void Sequence::check_reply_size() const {
  const int64_t scored = scored_prompt_tokens() + 1;
  if (logprob_bytes(scored) > setup_.info.max_reply_bytes) {
    fail("the prompt's log-probabilities take ", bytes_text(logprob_bytes(scored)),
         ", but this machine's memory allows ", bytes_text(setup_.info.max_reply_bytes),
         "; lower top_logprobs_num, or raise logprob_start_len");
  }
}

int64_t Sequence::most_rows() const { return output.prompt_tokens + std::max<int64_t>(max_new_tokens_ - 1, 0); }

int64_t Sequence::first_scored_row() const {
  if (request_.return_logits) return 0;
  const bool scores_prompt = request_.return_logprob && request_.logprob_start_len >= 0;
  return std::min(scores_prompt ? request_.logprob_start_len : kMaxIndex, output.prompt_tokens - 1);
}

int64_t Sequence::skippable_rows() const { return std::max(first_scored_row(), output.computed_tokens); }

int64_t Sequence::skip_to(int64_t rows) {
  allocation.rows = std::max(allocation.rows, rows);
  const int64_t skipped = std::max<int64_t>(rows - output.computed_tokens, 0);
  output.computed_tokens += skipped;
  output.cached_tokens += skipped;
  return skipped;
}

bool Sequence::needs_logits(int64_t position) const {
  if (position < skippable_rows()) return false;
  return request_.return_logits || position + 1 < output.prompt_tokens || max_new_tokens_ > 0;
}

void Sequence::consult_grammar(int64_t position) {
  if (!request_.constraint || position + 1 < output.prompt_tokens || max_new_tokens_ == 0) return;
  try {
    const std::size_t known = std::exchange(tokens_in_grammar_, output.output_ids.size());
    mask_ = request_.constraint(std::span(output.output_ids).subspan(known));
    if (!allows_any(mask_, setup_.run.model.vocab_size)) fail("it allows no token of this model's here");
  } catch (const Error& error) {
    grammar_fault_ = concat("grammar: ", error.what());
  }
}

RowOutcome Sequence::evaluate(int64_t position, std::span<float> logits, Executor* threads) const {
  if (grammar_fault_ && position + 1 >= output.prompt_tokens) return {RowOutcome::Fault::grammar};
  if (!largest_finite(logits.data(), std::ssize(logits)).all_finite) return {RowOutcome::Fault::not_finite};
  RowOutcome outcome = {.logits = request_.return_logits ? logits : std::span<float>()};
  try {
    if (position + 1 < output.prompt_tokens) {
      if (request_.return_logprob && request_.logprob_start_len >= 0 && position >= request_.logprob_start_len) {
        outcome.logprobs = logprobs(logits, tokens_[position + 1]);
      }
    } else if (max_new_tokens_ > 0) {
      const int32_t token = draw(logits, threads);
      outcome.token = token;
      if (request_.return_logprob) outcome.logprobs = logprobs(logits, token);
    }
  } catch (const std::bad_alloc&) {
    outcome.fault = RowOutcome::Fault::out_of_memory;
  }
  return outcome;
}

/// Leaves the logits alone if they are still wanted.
int32_t Sequence::draw(std::span<float> logits, Executor* threads) const {
  std::vector<float> copy;
  if (request_.return_logprob || request_.return_logits) {
    copy.assign(logits.begin(), logits.end());
    logits = copy;
  }
  const bool may_stop = std::ssize(output.output_ids) >= request_.sampling.min_new_tokens;
  return sample(logits, request_.sampling, tokens().first(output.prompt_tokens), output.output_ids,
                {mask_, may_stop ? std::span<const int64_t>() : stop_tokens_}, threads);
}

void Sequence::advance(RowOutcome outcome) {
  const int64_t position = allocation.rows++;
  if (position < output.computed_tokens) return;  // it ran before a preemption
  ++output.computed_tokens;
  if (outcome.fault == RowOutcome::Fault::out_of_memory) throw std::bad_alloc();
  if (outcome.fault == RowOutcome::Fault::not_finite) {
    abort(concat("the logits at position ", position, " are NaN or infinite; the weights are probably damaged"));
    return;
  }
  if (outcome.fault == RowOutcome::Fault::grammar) {
    abort(grammar_fault_.value_or(""), AbortCause::request);
    return;
  }
  output.logits.insert(output.logits.end(), outcome.logits.begin(), outcome.logits.end());
  if (outcome.token) {
    emit(*outcome.token, std::move(outcome.logprobs));
  } else if (position + 1 >= output.prompt_tokens) {
    output.finish = Finish::length;
  } else if (outcome.logprobs) {
    output.input_logprobs.push_back(std::move(*outcome.logprobs));
  }
}

PositionLogprobs Sequence::logprobs(std::span<const float> logits, int32_t token) const {
  return log_probabilities(logits, token, request_.top_logprobs_num, request_.token_ids_logprob);
}

void Sequence::emit(int32_t next, std::optional<PositionLogprobs> logprobs) {
  const int64_t position = std::ssize(tokens_);
  // The last step that can fail adds the log-probabilities, so a token never comes without them.
  make_room(tokens_);
  make_room(output.output_ids);
  if (logprobs) output.output_logprobs.push_back(std::move(*logprobs));
  tokens_.push_back(next);
  output.output_ids.push_back(next);
  if (std::find(stop_tokens_.begin(), stop_tokens_.end(), next) != stop_tokens_.end()) {
    output.finish = Finish::stop;
  } else if (std::ssize(output.output_ids) == max_new_tokens_) {
    output.finish = Finish::length;
  } else if (logprob_bytes(scored_prompt_tokens() + std::ssize(output.output_ids) + 1) > setup_.info.max_reply_bytes) {
    abort("the reply's log-probabilities have filled a quarter of this machine's memory; lower top_logprobs_num");
  } else if (replay && replay->contradicts(position, next)) {
    abort(concat("replay: the reply left the trace at position ", position,
                 "; use the sampling parameters and seed that made it, or give its tokens as the prompt"),
          AbortCause::request);
  } else if (replay && position >= replay->end_row()) {
    abort(concat("replay: the reply did not stop where the trace ends, at position ", position,
                 "; use the stop strings that made it, or lower max_new_tokens"),
          AbortCause::request);
  }
}

void Sequence::abort(std::string error, AbortCause cause) {
  output.finish = Finish::abort;
  output.abort_cause = cause;
  output.error = std::move(error);
}

int64_t Sequence::keep_only(int64_t new_tokens) {
  const int64_t dropped = std::ssize(output.output_ids) - new_tokens;
  if (dropped <= 0) return 0;
  output.output_ids.resize(new_tokens);
  tokens_.resize(tokens_.size() - dropped);
  output.output_logprobs.resize(output.output_logprobs.size() - std::min(dropped, std::ssize(output.output_logprobs)));
  output.computed_tokens = std::ssize(tokens_) - 1;
  if (request_.return_logits) output.logits.resize(output.computed_tokens * setup_.run.model.vocab_size);
  output.finish = Finish::running;
  return dropped;
}

void Sequence::abort_for_memory() {
  capture.reset();
  abort("out of memory");  // short enough to lie inside the string
}

Output Sequence::take_output() {
  if (!finished()) abort("released before it finished");
  if (capture) capture->finish(std::min(output.computed_tokens, std::ssize(tokens_) - 1), tokens_, output);
  return std::move(output);
}

CheckedRequest::CheckedRequest(std::unique_ptr<Sequence> sequence) : sequence_(std::move(sequence)) {}
CheckedRequest::CheckedRequest(CheckedRequest&&) noexcept = default;
CheckedRequest& CheckedRequest::operator=(CheckedRequest&&) noexcept = default;
CheckedRequest::~CheckedRequest() = default;

const Sequence& CheckedRequest::sequence() const {
  if (!sequence_) fail("the request has been submitted already; check it again to run it twice");
  return *sequence_;
}

int64_t CheckedRequest::most_new_tokens() const { return sequence().most_new_tokens(); }

int64_t CheckedRequest::capture_bytes(int64_t new_tokens) const {
  const Sequence& checked = sequence();
  const int64_t rows = checked.output.prompt_tokens + std::clamp<int64_t>(new_tokens, 0, checked.most_new_tokens());
  return checked.capture ? checked.capture->bytes_until(rows) : 0;
}

}  // namespace fulmen
