#include <atomic>
#include <chrono>
#include <random>
#include <thread>

#include "distributed/watchdog.h"
#include "job.h"

namespace fulmen::test {
namespace {

class Pipelines : public testing::TestWithParam<std::string> {};

/// Submits, steps, interrupts and releases at random, with shared prefixes and replays, in a pool that runs out.
TEST_P(Pipelines, AnyHistoryGivesEachRequestItsOwnResultAndLeaksNothing) {
  const std::string topk = GetParam() == "glm_moe_dsa" ? "index_topk=8" : "index_topk=2";
  Engine alone(fixture(GetParam()), settings_with({topk, "disable_radix_cache=true", "threads=1"}));
  int64_t preemptions = 0;
  int64_t hits = 0;
  int interruptions = 0;
  for (unsigned seed = 0; seed < 10; ++seed) {  // timing moves the interruptions, so a few could miss the cache
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    const int count = 2 + static_cast<int>(seed % 2);
    Job job(fixture(GetParam()), count,
            all_with({topk, concat("page_size=", 1 + seed % 4), "max_total_tokens=48", "max_running_requests=5",
                      concat("chunked_prefill_size=", 3 + below(8))}));
    ASSERT_TRUE(job.engine) << job.errors[0];
    Engine& engine = *job.engine;
    std::map<Engine::RequestId, Request> live;
    for (int submitted = 0; submitted < 14 || !live.empty();) {
      if (submitted < 14 && below(4) == 0) {
        Request request = random_request(1 + below(30), 1 + below(16), static_cast<unsigned>(below(3)));
        if (below(5) == 0) request.replay = alone.generate(request).trace;
        request.return_logits = below(4) == 0;
        request.return_logprob = true;
        request.return_indexer_topk = below(3) > 0;
        request.return_routed_experts = below(2) > 0;
        live.emplace(engine.submit(request), request);
        ++submitted;
      }
      try {
        const bool stepped = engine.step([polls = below(25) == 0 ? below(20) : -1]() mutable {
          if (polls-- == 0) throw Interrupted();
        });
        ASSERT_EQ(stepped, !live.empty());
      } catch (const Interrupted&) {
        ++interruptions;
      }
      std::erase_if(live, [&](const auto& entry) {
        const bool finished = engine.output(entry.first).finish != Finish::running;
        if (!finished && below(100) > 0) return false;
        const Output output = engine.release(entry.first);
        if (!finished) return true;
        const Output expected = alone.generate(entry.second);
        expect_same(output, expected);
        EXPECT_EQ(output.output_logprobs.back().chosen.logprob, expected.output_logprobs.back().chosen.logprob);
        return true;
      });
    }
    EXPECT_EQ(engine.stats().free_pages, engine.stats().total_pages);
    EXPECT_EQ(engine.stats().free_slots, engine.stats().total_slots);
    preemptions += engine.stats().preemptions;
    hits += engine.stats().cached_tokens;
    job.close();
    EXPECT_EQ(job.errors, std::vector<std::string>(count));
    EXPECT_EQ(job.network.finished, count);
  }
  EXPECT_GT(preemptions, 2);
  EXPECT_GT(hits, 50);
  EXPECT_GT(interruptions, 2);
}

INSTANTIATE_TEST_SUITE_P(Families, Pipelines, testing::Values("glm_moe_dsa", "deepseek_v4", "minimax_m3"),
                         [](const auto& info) { return info.param; });

TEST(Pipeline, EveryRankHasAChunkBeforeTheFirstEnds) {
  Job job(fixture("glm_moe_dsa"), 3, all_with({"chunked_prefill_size=16"}));
  job.engine->generate(random_request(16, 1));
  const int64_t chunk_bytes = job.engine->stats().pipeline_sent_bytes;
  const auto id = job.engine->submit(random_request(100, 1));
  job.engine->step();
  EXPECT_EQ(job.engine->output(id).computed_tokens, 16);
  EXPECT_EQ(job.engine->stats().pipeline_sent_bytes, 4 * chunk_bytes);
  // Two chunks are still on their way, and nobody will take their logits.
  job.close();
  EXPECT_EQ(job.errors, std::vector<std::string>(3));
  EXPECT_EQ(job.network.finished, 3);
  EXPECT_TRUE(job.network.open.empty());
}

TEST(Pipeline, DecodingRequestsDivideAmongTheRanks) {
  Job job(fixture("glm_moe_dsa"), 3, all_with({}));
  for (unsigned seed = 0; seed < 6; ++seed) job.engine->submit(random_request(4, 20, seed));
  job.engine->step();
  for (int steps = 1; steps <= 9; ++steps) {
    job.engine->step();
    EXPECT_EQ(job.engine->stats().generated_tokens, 6 + 2 * steps);
  }
  for (Engine::RequestId id = 0; id < 6; ++id) EXPECT_EQ(job.engine->output(id).output_ids.size(), 4);
}

TEST(Pipeline, ATiedHeadAndADerivedIndexerWorkToo) {
  const TemporaryFolder folder;
  write_tiny_llama(folder);
  const EngineSettings settings = llama_settings({"index_topk=13"});
  Job job(folder.path, 2, [&](int /*rank*/) -> const EngineSettings& { return settings; });
  const Request request = llama_request(200, 3, true);  // its logits come back in three parts
  expect_same(job.engine->generate(request), Engine(folder.path, settings).generate(request));
}

TEST(Pipeline, TheCachesFitTheSmallestHost) {
  const auto settings = [](int rank) {
    return settings_with({rank == 1 ? "host_memory=160MiB" : "host_memory=200MiB", "capture_memory_bytes=1MiB"});
  };
  Job job(fixture("glm_moe_dsa"), 2, settings);
  ASSERT_TRUE(job.engine) << job.errors[0];
  PlanSettings smaller = {settings(1)};
  smaller.engine.pipeline_parallel_size = 2;
  smaller.engine.threads = 1;
  EXPECT_EQ(job.engine->stats().total_pages,
            plan_memory(fixture("glm_moe_dsa"), smaller).capacity.value_or(Capacity{}).blocks);
}

TEST(Pipeline, EveryRankSaysWhichSettingsDiffer) {
  Job job(fixture("glm_moe_dsa"), 3, [](int rank) {
    // Another spelling is no difference.
    return settings_with(
        {rank == 2 ? "page_size=32" : "page_size=auto", rank == 1 ? "kv_cache_dtype=bf16" : "kv_cache_dtype=auto"});
  });
  job.close();
  for (const std::string& error : job.errors) {
    EXPECT_TRUE(error.ends_with("flags:\n  page_size is 64 for rank 0 on host0, but 32 for rank 2 on host2")) << error;
  }
}

TEST(Pipeline, ARankThatFailsTellsTheOthersWhy) {
  Job job(fixture("glm_moe_dsa"), 3, all_with({}));
  job.failing_rank = 2;
  const std::string reason = "rank 2 on host2 has stopped: its disk is full";
  EXPECT_TRUE(refuses([&] { job.engine->generate(random_request(20, 5)); }, reason));
  EXPECT_TRUE(refuses([&] { job.engine->step(); }, reason));
  job.close();
  EXPECT_EQ(job.errors[1], reason);
}

TEST(Pipeline, ASilentRankFailsTheRequests) {
  Job job(fixture("glm_moe_dsa"), 2, all_with({}));
  {
    const std::scoped_lock lock(job.network.mutex);
    job.network.dead_rank = 1;
  }
  job.ranks->hurry();
  EXPECT_TRUE(refuses([&] { job.engine->generate(random_request(20, 5)); }, "rank 1 on host1 has died"));
  job.close();
  EXPECT_EQ(job.network.finished, 0);
}

TEST(Watchdog, RingsOnlyForACallThatLasts) {
  using namespace std::chrono_literals;
  std::atomic<bool> rang = false;
  Watchdog watchdog(1ms, 3, [&] { rang = true; });
  std::this_thread::sleep_for(20ms);
  EXPECT_FALSE(rang);
  const Watchdog::Call call(watchdog);
  for (int i = 0; i < 10000 && !rang; ++i) std::this_thread::sleep_for(1ms);
  EXPECT_TRUE(rang);
}

TEST(PipelineUpdates, ReachEveryRankWhilePassesAreUnderWay) {
  const TemporaryFolder first;
  const TemporaryFolder second;
  write_tiny_llama(first);
  write_tiny_llama(second, 2);
  const Request request = llama_request(20, 6, false);
  Job job(first.path, 2, [](int /*rank*/) {
    return llama_settings({"enable_weight_updates=true", "chunked_prefill_size=4"});
  });
  ASSERT_TRUE(job.engine) << job.errors[0];
  Engine& engine = *job.engine;

  // Only the last rank reads the tensor that is missing.
  const TemporaryFolder faulty;
  std::string bytes = read_file(second.path / "model.safetensors");
  faulty.write("model.safetensors", bytes.replace(bytes.find("model.norm"), 10, "layers.1.x"));
  const auto running = engine.submit(request);
  engine.step();
  EXPECT_TRUE(refuses([&] { engine.update_weights(faulty.path); }, "rank 1"));
  while (engine.step()) {
  }
  expect_same(engine.release(running), Engine(first.path, llama_settings()).generate(request));

  const auto begun = engine.submit(request);
  Request unscored = request;
  unscored.return_logits = false;
  const auto prefilling = engine.submit(unscored);
  engine.step();
  engine.update_weights(second.path, "2");
  while (engine.step()) {
  }
  EXPECT_TRUE(engine.release(begun).error.starts_with("weights:"));
  EXPECT_EQ(engine.output(prefilling).weight_version, "2");
  Engine fresh(second.path, llama_settings());
  expect_same(engine.release(prefilling), fresh.generate(unscored));
  expect_same(engine.generate(request), fresh.generate(request));
}

}  // namespace
}  // namespace fulmen::test
