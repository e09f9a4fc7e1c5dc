#include <map>
#include <random>

#include "job.h"
#include "steering.h"

namespace fulmen::test {
namespace {

struct Drafting {
  std::string model;
  std::string method;
};

void PrintTo(const Drafting& drafting, std::ostream* out) {
  *out << drafting.model << "_" << drafting.method;
}  // NOLINT(readability-identifier-naming)

std::vector<float> chosen_logprobs(const Output& output) {
  std::vector<float> values;
  values.reserve(output.output_logprobs.size());
  for (const PositionLogprobs& position : output.output_logprobs) values.push_back(position.chosen.logprob);
  return values;
}

class Speculation : public testing::TestWithParam<Drafting> {
 protected:
  static std::string topk() { return GetParam().model == "glm_moe_dsa" ? "index_topk=8" : "index_topk=2"; }

  static std::vector<std::string> drafting(int64_t tokens, std::vector<std::string> more) {
    const auto& [model, method] = GetParam();
    more.insert(more.end(), {topk(), "speculative_config.method=" + method, "speculative_config.adaptive=false",
                             concat("speculative_config.num_speculative_tokens=", tokens)});
    if (method == "draft_model") more.push_back("speculative_config.model=" + fixture("deepseek_v32").string());
    return more;
  }
};

/// Submits, steps and interrupts at random, with shared prefixes, in a pool that runs out, on one rank and on two.
TEST_P(Speculation, AnyHistoryGivesWhatPlainDecodingGivesAndLeaksNothing) {
  Engine plain(fixture(GetParam().model), settings_with({topk(), "disable_radix_cache=true", "threads=1"}));
  EngineStats total;
  for (unsigned seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    const auto settings =
        drafting(1 + seed, {concat("page_size=", 1 + seed), "max_total_tokens=64", "max_running_requests=4",
                            concat("chunked_prefill_size=", 6 + below(12))});
    const auto job = seed % 2 == 1 ? std::make_unique<Job>(fixture(GetParam().model), 2, all_with(settings)) : nullptr;
    ASSERT_TRUE(!job || job->engine) << job->errors[0];
    const auto alone = job ? nullptr : std::make_unique<Engine>(fixture(GetParam().model), settings_with(settings));
    Engine& engine = job ? *job->engine : *alone;
    std::map<Engine::RequestId, Request> live;
    std::vector<int64_t> last_turn;
    for (int submitted = 0; submitted < 8 || !live.empty();) {
      if (submitted < 8 && below(5) == 0) {
        Request request = cacheable(1 + below(16), 8 + below(16), static_cast<unsigned>(below(2)));
        // Its pages would show whatever a rejected draft had left.
        if (!last_turn.empty() && last_turn.size() < 50) request.input_ids = std::exchange(last_turn, {});
        request.return_logits = below(4) == 0;
        live.emplace(submit_steered(engine, request, random()), request);
        ++submitted;
      }
      try {
        engine.step([polls = below(25) == 0 ? below(40) : -1]() mutable {
          if (polls-- == 0) throw Interrupted();
        });
      } catch (const Interrupted&) {
        continue;
      }
      std::erase_if(live, [&](const auto& entry) {
        if (engine.output(entry.first).finish == Finish::running) return false;
        const Output output = engine.release(entry.first);
        Request request = entry.second;
        request.constraint = following(output.output_ids);
        const Output expected = plain.generate(request);
        expect_same(output, expected);
        EXPECT_EQ(chosen_logprobs(output), chosen_logprobs(expected));
        last_turn = request.input_ids;
        last_turn.insert(last_turn.end(), output.output_ids.begin(), output.output_ids.end());
        return true;
      });
    }
    const EngineStats stats = engine.stats();
    EXPECT_EQ(stats.free_pages, stats.total_pages);
    EXPECT_EQ(stats.free_slots, stats.total_slots);
    total.preemptions += stats.preemptions;
    total.cached_tokens += stats.cached_tokens;
    total.draft_tokens += stats.draft_tokens;
    total.accepted_tokens += stats.accepted_tokens;
  }
  EXPECT_GT(total.preemptions, 0);
  EXPECT_GT(total.cached_tokens, 0);
  EXPECT_GT(total.accepted_tokens, 30);
  EXPECT_GT(total.draft_tokens - total.accepted_tokens, 30);
}

/// Past the window, and over the end of a group of 128.
TEST_P(Speculation, ALongReplyEndsAtTheContextsLimitAndCanBeCutShort) {
  Engine plain(fixture(GetParam().model), settings_with({topk()}));
  Engine engine(fixture(GetParam().model), settings_with(drafting(3, {"context_length=144", "page_size=16"})));
  for (const std::optional<int64_t> kept : {std::optional<int64_t>(), std::optional<int64_t>(7)}) {
    Request request = random_request(110, 99);
    const Engine::RequestId id = submit_steered(engine, request, 1);
    while (engine.step()) {
    }
    const Output output = engine.release(id, kept);
    ASSERT_EQ(output.output_ids.size(), kept.value_or(34));
    EXPECT_EQ(output.verify_steps + output.accepted_tokens, 33);
    request.sampling.max_new_tokens = std::ssize(output.output_ids);
    request.constraint = following(output.output_ids);
    Output expected = plain.generate(request);
    if (kept) expected.finish = Finish::abort;
    expect_same(output, expected);
  }
}

INSTANTIATE_TEST_SUITE_P(Methods, Speculation,
                         testing::Values(Drafting{"glm_moe_dsa", "ngram"}, Drafting{"deepseek_v4", "ngram"},
                                         Drafting{"minimax_m3", "draft_model"}, Drafting{"deepseek_v32_fp8", "mtp"},
                                         Drafting{"deepseek_v4_fp4", "mtp"}),
                         testing::PrintToStringParamName());

TEST(Grammars, OneThatFailsOrAllowsNothingAbortsOnlyItsRequest) {
  Engine engine(fixture("glm_moe_dsa"), settings_with());
  const Output expected = engine.generate(random_request(5, 4));
  Request failing = random_request(5, 4);
  failing.constraint = [](std::span<const int32_t> fresh) -> std::vector<uint8_t> {
    if (!fresh.empty()) throw Error("too costly");
    return {};
  };
  Request impossible = random_request(5, 4);
  impossible.constraint = following({264});
  const auto ids = {engine.submit(failing), engine.submit(impossible)};
  expect_same(engine.generate(random_request(5, 4)), expected);
  EXPECT_EQ(engine.output(ids.begin()[0]).error, "grammar: too costly");
  EXPECT_EQ(engine.output(ids.begin()[0]).output_ids, std::vector{expected.output_ids[0]});
  EXPECT_TRUE(engine.output(ids.begin()[1]).error.starts_with("grammar: it allows no token"));
}

TEST(Grammars, OneThatHasEndedOverridesMinNewTokens) {
  Engine engine(fixture("glm_moe_dsa"), settings_with());
  Request request = random_request(5, 9);
  request.sampling = {.min_new_tokens = 8, .stop_token_ids = {7}};
  request.constraint = following({20, 7});
  const Output output = engine.generate(request);
  EXPECT_EQ(output.output_ids, (std::vector{20, 7}));
  EXPECT_EQ(output.finish, Finish::stop);
}

}  // namespace
}  // namespace fulmen::test
