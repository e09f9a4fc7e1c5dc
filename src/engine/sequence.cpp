#include "engine/sequence.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/host.h"
#include "engine/sampler.h"

namespace fulmen {
namespace {

int64_t topk_row_size(const ModelDescription& model) { return model.selecting_layers() * model.indexer.topk; }
int64_t expert_row_size(const ModelDescription& model) { return model.expert_layers() * model.experts.per_token; }

int64_t token_limit(const Setup& setup) { return std::min(setup.context_length, setup.pages * setup.page_size); }

template <class Allowed>
void check_forced(std::string_view what, std::span<const int32_t> entries, int64_t rows, int64_t row_size,
                  const Allowed& allowed) {
  if (entries.empty()) return;
  if (std::ssize(entries) != rows * row_size) {
    fail("the forced ", what, " has ", entries.size(), " entries, but this request needs ", rows, " rows of ",
         row_size);
  }
  for (int64_t i = 0; i < std::ssize(entries); ++i) {
    if (!allowed(i / row_size, entries[i]))
      fail("the forced ", what, " holds ", entries[i], " in row ", i / row_size, ", which is out of range");
  }
}

}  // namespace

Sequence::Sequence(Request request, const Setup& setup) : request_(std::move(request)), setup_(setup) {
  SamplingParams& sampling = request_.sampling;
  output.prompt_tokens = std::ssize(request_.input_ids);
  check_sampling(sampling, setup.model->vocab_size);
  check_prompt();
  check_range("logprob_start_len", request_.logprob_start_len, -1, output.prompt_tokens);
  check_range("indexer_topk_start_len", request_.choices_start_len, 0, output.prompt_tokens);
  check_range("top_logprobs_num", request_.top_logprobs_num, 0, setup.model->vocab_size);
  max_new_tokens_ = std::min(sampling.max_new_tokens, token_limit(setup) - output.prompt_tokens);
  request_.return_indexer_topk = request_.return_indexer_topk && setup.capture_enabled;
  check_capture();
  if (!sampling.seed) sampling.seed = std::random_device()();
  stop_tokens_ = sampling.stop_token_ids;
  if (!sampling.ignore_eos) stop_tokens_.insert(stop_tokens_.end(), setup.eos_tokens.begin(), setup.eos_tokens.end());
}

void Sequence::check_prompt() const {
  const int64_t size = output.prompt_tokens;
  if (size == 0) fail("the prompt is empty; give at least one token");
  const int64_t limit = token_limit(setup_);
  if (size + std::min<int64_t>(request_.sampling.max_new_tokens, 1) > limit) {
    const bool pool_binds = limit < setup_.context_length;
    fail("the prompt has ", size, " tokens, but ", pool_binds ? "max_total_tokens" : "context_length", " is ", limit,
         ", reply included; shorten the prompt",
         limit < setup_.model->longest_context() ? " or raise that setting" : "");
  }
  for (const int64_t token : request_.input_ids) {
    if (token < 0 || token >= setup_.model->vocab_size) {
      fail("the prompt holds token id ", token, ", but the model's ids run from 0 to ", setup_.model->vocab_size - 1);
    }
  }
}

void Sequence::check_capture() const {
  const ModelDescription& model = *setup_.model;
  const int64_t choices = (request_.return_indexer_topk ? topk_row_size(model) : 0) +
                          (request_.return_routed_experts ? expert_row_size(model) : 0);
  const int64_t bytes = checked_product("the capture", most_rows() - request_.choices_start_len, 4 * choices) +
                        (request_.return_logits ? 4 * most_rows() * model.vocab_size : 0);
  if (bytes > 0 && bytes > usable_memory() / 4) {
    fail("returning the selections or logits of ", most_rows(), " tokens takes ", bytes,
         " bytes, over a quarter of this machine's memory; shorten the prompt or lower max_new_tokens");
  }
  check_forced("indexer_topk", request_.forced.indexer_topk, most_rows(), topk_row_size(model),
               [](int64_t row, int32_t position) { return position >= -1 && position <= row; });
  check_forced("routed_experts", request_.forced.routed_experts, most_rows(), expert_row_size(model),
               [&](int64_t /*row*/, int32_t expert) { return expert >= 0 && expert < model.experts.count; });
}

int64_t Sequence::most_rows() const { return output.prompt_tokens + std::max<int64_t>(max_new_tokens_ - 1, 0); }

int64_t Sequence::pending_rows() const {
  return finished() ? 0 : output.prompt_tokens + std::ssize(output.output_ids) - output.computed_tokens;
}

int32_t Sequence::token(int64_t position) const {
  if (position < output.prompt_tokens) return static_cast<int32_t>(request_.input_ids[position]);
  return output.output_ids[position - output.prompt_tokens];
}

bool Sequence::scores_prompt_at(int64_t position) const {
  return request_.return_logprob && request_.logprob_start_len >= 0 && position >= request_.logprob_start_len;
}

bool Sequence::needs_logits(int64_t position) const {
  if (request_.return_logits) return true;
  if (position + 1 >= output.prompt_tokens) return max_new_tokens_ > 0;
  return scores_prompt_at(position);
}

void Sequence::advance(std::span<float> logits) {
  if (finished()) return;
  const int64_t position = output.computed_tokens++;
  if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) {
    output.error =
        concat("the logits at position ", position, " are NaN or infinite; the weights are probably damaged");
    output.finish = Finish::abort;
    return;
  }
  if (request_.return_logits) output.logits.insert(output.logits.end(), logits.begin(), logits.end());
  if (position + 1 >= output.prompt_tokens) {
    emit(logits);
  } else if (scores_prompt_at(position)) {
    const int32_t next = token(position + 1);
    output.input_logprobs.push_back(LogSoftmax(logits, request_.top_logprobs_num).of(next, logits[next]));
  }
}

void Sequence::emit(std::span<float> logits) {
  if (max_new_tokens_ == 0) {
    output.finish = Finish::length;
    return;
  }
  std::vector<float> original;
  if (request_.return_logprob) original.assign(logits.begin(), logits.end());
  const bool may_stop = std::ssize(output.output_ids) >= request_.sampling.min_new_tokens;
  const int32_t next = sample(logits, request_.sampling, request_.input_ids, output.output_ids,
                              may_stop ? std::span<const int64_t>() : stop_tokens_);
  output.output_ids.push_back(next);
  if (request_.return_logprob) {
    output.output_logprobs.push_back(LogSoftmax(original, request_.top_logprobs_num).of(next, original[next]));
  }
  if (std::find(stop_tokens_.begin(), stop_tokens_.end(), next) != stop_tokens_.end()) {
    output.finish = Finish::stop;
  } else if (std::ssize(output.output_ids) == max_new_tokens_) {
    output.finish = Finish::length;
  }
}

Output Sequence::take_output() {
  const int64_t end = std::min(output.computed_tokens, output.prompt_tokens + std::ssize(output.output_ids) - 1);
  const int64_t rows = std::max<int64_t>(end - request_.choices_start_len, 0);
  if (request_.return_indexer_topk) output.choices.indexer_topk.resize(rows * topk_row_size(*setup_.model));
  if (request_.return_routed_experts) output.choices.routed_experts.resize(rows * expert_row_size(*setup_.model));
  if (!finished()) {
    output.finish = Finish::abort;
    output.error = "released before it finished";
  }
  return std::move(output);
}

}  // namespace fulmen
