#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fulmen/trace.h"

namespace fulmen {

/// SGLang's names and defaults. Penalties and biases apply first, then temperature, top_k, top_p and min_p.
struct SamplingParams {
  std::int64_t max_new_tokens = 128;
  std::int64_t min_new_tokens = 0;
  double temperature = 1;  ///< below 1e-6 is greedy
  double top_p = 1;
  std::int64_t top_k = -1;
  double min_p = 0;
  double frequency_penalty = 0;
  double presence_penalty = 0;
  double repetition_penalty = 1;
  std::optional<std::int64_t> seed;  ///< unset: a random one
  std::vector<std::int64_t> stop_token_ids;
  bool ignore_eos = false;
  std::map<std::int64_t, double> logit_bias;
};

/// The discrete choices of a forward pass, a row for each token that ran.
struct Choices {
  std::vector<std::int32_t> indexer_topk;    ///< [rows, selecting_layers, index_topk]
  std::vector<std::int32_t> routed_experts;  ///< [rows, layers, experts_per_token]; as in SGLang, 0 in dense layers
};

/// A grammar. It is given the reply's tokens that are new since its last call, none of which is ever taken back, and
/// returns those that may come next: token t is bit t % 8 of byte t / 8. An empty mask allows all.
using TokenConstraint = std::function<std::vector<std::uint8_t>(std::span<const std::int32_t> fresh)>;

struct Request {
  std::vector<std::int64_t> input_ids;
  SamplingParams sampling;
  /// Called inside Engine::step before each draw. If it throws a fulmen::Error, only this request is aborted.
  TokenConstraint constraint;
  bool return_logprob = false;          ///< the next three need it
  std::int64_t logprob_start_len = -1;  ///< also score the prompt's tokens after this one; -1: none of them
  std::int64_t top_logprobs_num = 0;
  std::vector<std::int32_t> token_ids_logprob;
  bool return_indexer_topk = false;         ///< needs the setting enable_return_indexer_topk
  bool return_routed_experts = false;       ///< and this enable_return_routed_experts
  std::int64_t indexer_topk_start_len = 0;  ///< leaves out that many leading rows
  std::int64_t routed_experts_start_len = 0;
  std::optional<std::int64_t> indexer_topk_end_len;  ///< the row at which both captures stop
  std::vector<std::int32_t> indexer_topk_layers;     ///< among the layers that select; none means all
  bool compact_capture = false;                      ///< fills only Output::trace
  bool return_logits = false;
  bool return_draft_logits = false;  ///< of a draft layer or a draft model, to check one
  /// Either replaces the model's own choices. It must cover every row that can run.
  std::optional<Trace> replay;
  Choices forced;
  /// The caller may end the reply, as at a stop string. So a replay need only cover the prompt, and a reply that
  /// outruns it is aborted.
  bool caller_stops = false;
  /// Only requests with the same salt share cached prefixes. Otherwise cached_tokens, or the time of a reply, tells one
  /// user what another has sent.
  std::string cache_salt;
};

struct TokenLogprob {
  float logprob;
  std::int32_t token;
};

/// From the model's own distribution, before penalties and temperature.
struct PositionLogprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;
  std::vector<TokenLogprob> asked;  ///< by token_ids_logprob
};

struct Logprobs {
  std::vector<PositionLogprobs> input;
  std::vector<PositionLogprobs> output;
};

enum class Finish : std::uint8_t { running, stop, length, abort };
/// What aborted a request: the engine's own failure, something that the request asked for, or an update of the weights.
enum class AbortCause : std::uint8_t { engine, request, new_weights };

/// What a drafter made of the `depth`-th token after a request's first `length`, given its own guesses before that.
struct DraftLogits {
  std::int64_t length;
  std::int64_t depth;
  std::vector<float> logits;
};

struct Output {
  std::vector<std::int32_t> output_ids;  ///< a stop token included
  Finish finish = Finish::running;
  AbortCause abort_cause = AbortCause::engine;
  std::string error;  ///< why it was aborted
  std::int64_t prompt_tokens = 0;
  std::int64_t computed_tokens = 0;  ///< that have run through the model, or were cached
  std::int64_t cached_tokens = 0;    ///< that the prefix cache supplied
  std::int64_t preemptions = 0;
  std::int64_t verify_steps = 0;  ///< that it has decoded in, if the engine speculates
  std::int64_t draft_tokens = 0;  ///< that those verified
  std::int64_t accepted_tokens = 0;
  std::string weight_version;  ///< of all its tokens
  std::vector<PositionLogprobs> input_logprobs;
  std::vector<PositionLogprobs> output_logprobs;
  /// The captures come with Engine::release. The last token never runs, so they end at row prompt + completion - 1.
  bool has_indexer_topk = false;
  bool has_routed_experts = false;
  Choices choices;
  std::optional<Trace> trace;
  std::vector<float> logits;  ///< [computed_tokens, vocab_size]
  std::vector<DraftLogits> draft_logits;
};

}  // namespace fulmen
