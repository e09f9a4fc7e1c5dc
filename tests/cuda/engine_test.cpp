// The whole engine on a GPU, against transformers' recorded results and against the CPU.

#include "fulmen/engine.h"

#include "checkpoint/safetensors.h"
#include "cpp/engine/files.h"
#include "cpp/engine/steering.h"
#include "cuda/rig.h"

namespace fulmen::test {
namespace {

using Names = std::vector<std::string>;

constexpr const char* kCheckpoints[] = {"deepseek_v32", "deepseek_v32_fp8", "glm_moe_dsa",
                                        "deepseek_v4",  "deepseek_v4_fp4",  "minimax_m3"};
/// One of each forward pass.
constexpr const char* kFamilies[] = {"deepseek_v32_fp8", "deepseek_v4_fp4", "minimax_m3"};

template <class T>
std::vector<T> reference(const std::string& name, const std::string& tensor) {
  const SafetensorsFile file(fixture(name) / "reference.safetensors");
  const std::span<const std::byte> bytes = file.tensors().at(tensor).bytes;
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

/// On the GPU, small, and with capture on; then each "name=value".
Engine load(const std::filesystem::path& folder, const Names& assignments = {}) {
  EngineSettings settings;
  settings.device = concat("cuda:", device_number());
  settings.chunked_prefill_size = 256;
  settings.threads = 2;
  settings.max_total_tokens = 1024;
  settings.max_running_requests = 6;
  settings.enable_return_indexer_topk = settings.enable_return_routed_experts = true;
  for (const std::string& each : assignments)
    settings.set(each.substr(0, each.find('=')), each.substr(each.find('=') + 1));
  return Engine(folder, settings, {.log = [](LogLevel /*level*/, const std::string& /*line*/) {}});
}

Request greedy(const Engine& engine, int prompt_tokens, int new_tokens, int seed = 0) {
  Request request = {.sampling = {.max_new_tokens = new_tokens, .temperature = 0, .ignore_eos = true},
                     .return_indexer_topk = engine.info().captures_indexer_topk,
                     .return_routed_experts = engine.info().captures_routed_experts,
                     .return_logits = true};
  Random random(seed);
  for (int i = 0; i < prompt_tokens; ++i) request.input_ids.push_back(random.between(0, 255));
  return request;
}

void expect_same_output(const Output& actual, const Output& expected, const std::string& what) {
  expect(actual.finish == Finish::length, what, ": ", actual.error);
  expect_same(actual.output_ids, expected.output_ids, what + ": the tokens");
  expect_same(actual.logits, expected.logits, what + ": the logits");
  expect_same(actual.choices.indexer_topk, expected.choices.indexer_topk, what + ": the selections");
  expect_same(actual.choices.routed_experts, expected.choices.routed_experts, what + ": the experts");
}

FULMEN_TEST(every_checkpoint_generates_transformers_tokens_with_and_without_host_experts) {
  for (const std::string name : kCheckpoints) {
    for (const std::string experts : {"cuda", "cpu"}) {
      Engine engine =
          load(fixture(name), {"dtype=fp32", "attention_config.indexer_kv_dtype=fp32", "experts_device=" + experts});
      const Ints prompt = reference<int32_t>(name, "input_ids");
      Request request = greedy(engine, 0, 16);
      request.input_ids.assign(prompt.begin(), prompt.end());
      const Output output = engine.generate(request);
      const std::string what = concat(name, " with experts on ", experts);
      expect_same(output.output_ids, reference<int32_t>(name, "greedy"), what);
      const Floats first = reference<float>(name, "logits");
      const Floats later = reference<float>(name, "greedy_logits");
      Doubles expected(first.begin(), first.end() - engine.info().vocab_size);
      expected.insert(expected.end(), later.begin(), later.end());
      expect_close(output.logits, expected, 1e-3, what);
      expect(engine.stats().graph_steps == 15, what, ": ", engine.stats().graph_steps, " steps ran as graphs");
    }
  }
}

FULMEN_TEST(drafts_change_no_bit_and_are_verified_in_graphs) {
  for (const auto& [name, method] : {std::pair("deepseek_v32_fp8", "mtp"), std::pair("deepseek_v4_fp4", "mtp"),
                                     std::pair("minimax_m3", "draft_model")}) {
    Names settings = {"page_size=4", "max_total_tokens=32", "index_topk=2", "chunked_prefill_size=16"};
    Engine plain = load(fixture(name), settings);
    settings.insert(settings.end(), {concat("speculative_config.method=", method), "speculative_config.adaptive=false",
                                     "speculative_config.num_speculative_tokens=2"});
    if (std::string_view(method) != "mtp")
      settings.push_back("speculative_config.model=" + fixture("deepseek_v32").string());
    Engine engine = load(fixture(name), settings);
    std::vector requests = {greedy(engine, 9, 11), greedy(engine, 7, 11, 1)};
    const std::vector ids = {submit_steered(engine, requests[0], 1), submit_steered(engine, requests[1], 2)};
    while (engine.step()) {
    }
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const Output output = engine.release(ids[i]);
      requests[i].constraint = following(output.output_ids);
      expect_same_output(output, plain.generate(requests[i]), name);
    }
    const EngineStats stats = engine.stats();
    expect(stats.accepted_tokens > 0 && stats.accepted_tokens < stats.draft_tokens && stats.preemptions > 0 &&
               2 * stats.graph_steps >= stats.verify_steps,
           name, ": ", stats.accepted_tokens, " of ", stats.draft_tokens, " accepted, ", stats.preemptions,
           " preemptions, ", stats.graph_steps, " graphs");
  }
}

FULMEN_TEST(saved_prefixes_and_new_weights_reach_the_gpu) {
  const TemporaryFolder first;
  const TemporaryFolder second;
  write_tiny_llama(first);
  write_tiny_llama(second, 2);
  const Names settings = {"page_size=4", "enable_weight_updates=true",
                          "prefix_cache_dir=" + (first.path / "saved").string()};
  Engine fresh = load(second.path, settings);
  Request request = greedy(fresh, 14, 3);
  request.return_logits = false;
  request.return_logprob = true;
  const auto logprobs = [](const Output& output) {
    Floats values;
    for (const PositionLogprobs& position : output.output_logprobs) values.push_back(position.chosen.logprob);
    return values;
  };
  const Floats expected = logprobs(fresh.generate(request));
  Engine engine = load(first.path, settings);
  expect(engine.generate(request).cached_tokens == 0, "other weights' pages were restored");
  engine.update_weights(second.path);
  const Output output = engine.generate(request);
  expect(output.cached_tokens == 12, output.cached_tokens, " tokens were restored");
  expect_same(logprobs(output), expected, "the log-probabilities");
}

double distance(const Floats& a, const Floats& b) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += (double{a[i]} - b[i]) * (double{a[i]} - b[i]);
  return std::sqrt(squares);
}

/// With the choices of a float32 run, so that only rounding differs. The GPU rounds in the places that the CPU does,
/// and also attention's queries and weights and the absorbed matrix, which may as much as double the error.
void check_rounding(const std::filesystem::path& folder, Names settings, const std::string& what) {
  const auto with = [&](const Names& more) {
    Names all = settings;
    all.insert(all.end(), more.begin(), more.end());
    return load(folder, all);
  };
  Engine exact = with({"device=cpu", "dtype=fp32", "kv_cache_dtype=fp32"});
  Request request = greedy(exact, 45, 1);
  const Output truth = exact.generate(request);
  request.forced = truth.choices;
  const double allowed = 2 * distance(with({"device=cpu", "dtype=bf16"}).generate(request).logits, truth.logits);
  const Output output = with({}).generate(request);
  expect(output.logits.size() == truth.logits.size(), what, ": ", output.error);
  const double error = distance(output.logits, truth.logits);
  expect(error <= allowed, what, ": the logits are off by ", error, ", and the CPU's by ", allowed / 2);
}

FULMEN_TEST(bf16_on_the_tensor_cores_is_as_near_to_float32_as_on_the_cpu) {
  for (const std::string name : kCheckpoints) check_rounding(fixture(name), {}, name);
  check_rounding(fixture("deepseek_v32_fp8"), {"kv_cache_dtype=fp8_ds_mla", "experts_device=cpu"}, "V3.2's fp8 cache");
  check_rounding(fixture("deepseek_v4_fp4"), {"kv_cache_dtype=fp8_ds_mla"}, "V4's fp8 cache");
}

FULMEN_TEST(llama_and_its_derived_indexer_give_the_cpus_results) {
  const TemporaryFolder folder;
  write_tiny_llama(folder);
  for (Names settings :
       {Names{"dtype=fp32"}, {"dtype=fp32", "index_topk=13", "attention_config.indexer_kv_dtype=fp32"}}) {
    Engine engine = load(folder.path, settings);
    const Request request = greedy(engine, 40, 4);
    const Output output = engine.generate(request);
    settings.emplace_back("device=cpu");
    const Output expected = load(folder.path, settings).generate(request);
    expect_same(output.choices.indexer_topk, expected.choices.indexer_topk, "the selections");
    expect_close(output.logits, {expected.logits.begin(), expected.logits.end()}, 1e-4, "the logits");
  }
}

/// Alone and whole; then in chunks and odd pages, beside others, so that decode steps are padded.
void check_invariance(const std::string& name, Names settings) {
  Engine plain = load(fixture(name), settings);
  const Request request = greedy(plain, 45, 5);
  const Output alone = plain.generate(request);
  settings.insert(settings.end(), {"page_size=7", "chunked_prefill_size=19"});
  Engine engine = load(fixture(name), settings);
  Request other = greedy(engine, 3, 9, 1);
  other.return_indexer_topk = other.return_routed_experts = false;
  engine.submit(other);
  const Engine::RequestId id = engine.submit(request);
  engine.submit(greedy(engine, 1, 4, 2));
  while (engine.step()) {
  }
  expect_same_output(engine.release(id), alone, name);
  expect(engine.stats().graph_steps > 0, name, ": no step ran as a graph");
}

FULMEN_TEST(a_request_has_the_same_bits_in_any_chunks_pages_and_batch) {
  for (const std::string name : kFamilies) check_invariance(name, {});
  check_invariance("glm_moe_dsa", {"experts_device=cpu", "kv_cache_dtype=fp8"});
  check_invariance("deepseek_v4", {"kv_cache_dtype=fp8_ds_mla", "attention_config.indexer_kv_dtype=int8"});
}

FULMEN_TEST(the_prefix_cache_and_a_replay_change_no_bit) {
  for (const std::string name : kFamilies) {
    Engine engine = load(fixture(name), {"page_size=8"});
    Request request = greedy(engine, 22, 4);
    request.sampling = {.max_new_tokens = 4, .seed = 3, .ignore_eos = true};
    const Output first = engine.generate(request);

    // Its last page was filled by a decode step.
    Request longer = request;
    longer.input_ids.insert(longer.input_ids.end(), first.output_ids.begin(), first.output_ids.end() - 1);
    longer.sampling.max_new_tokens = 1;
    longer.return_logits = false;
    longer.return_logprob = true;
    const Output hit = engine.generate(longer);
    expect(hit.cached_tokens == 24, name, ": ", hit.cached_tokens, " tokens were cached");
    engine.flush_cache();
    const Output miss = engine.generate(longer);
    expect_same_output(hit, miss, name);
    expect(hit.output_logprobs[0].chosen.logprob == miss.output_logprobs[0].chosen.logprob, name, ": a hit differs");

    request.forced = first.choices;
    expect_same_output(engine.generate(request), first, name + " replayed");
    for (int32_t& expert : request.forced.routed_experts) expert ^= 1;
    request.sampling.temperature = 0;
    request.return_routed_experts = false;
    const Floats changed = engine.generate(request).logits;
    expect(!std::ranges::equal(changed, first.logits), name, ": forced experts did nothing");
  }
}

FULMEN_TEST(an_interrupted_step_is_repeated_with_the_same_result) {
  struct Interrupted {};
  Engine engine = load(fixture("deepseek_v4"), {"experts_device=cpu", "disable_radix_cache=true"});
  const Request request = greedy(engine, 9, 3);
  const Output expected = engine.generate(request);
  const Engine::RequestId id = engine.submit(request);
  int polls = 0;
  int interruptions = 0;
  while (engine.output(id).finish == Finish::running) {
    try {
      engine.step([&] {
        ++polls;
        if (polls == 5 || polls == 25 || (engine.output(id).output_ids.size() == 2 && interruptions == 2))
          throw Interrupted{};
      });
    } catch (const Interrupted&) {
      ++interruptions;
    }
  }
  expect(interruptions == 3, "there were ", interruptions, " interruptions");
  expect_same_output(engine.release(id), expected, "after interruptions");
}

}  // namespace
}  // namespace fulmen::test
