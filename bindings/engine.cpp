#include "fulmen/engine.h"
#include "checkpoint/gguf.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "module.h"

namespace fulmen::python {
namespace {

using namespace nb::literals;

/// The engine logs without the GIL, so its lines wait here until the call returns.
thread_local std::vector<std::pair<LogLevel, std::string>> pending_log;

void write_log() {
  for (const auto& [level, line] : std::exchange(pending_log, {})) {
    const nb::object logger = nb::module_::import_("logging").attr("getLogger")("fulmen");
    logger.attr(level == LogLevel::warning ? "warning" : "info")("%s", line);
  }
}

void make_engine(Engine* self, const std::filesystem::path& folder, const EngineSettings& settings,
                 const std::filesystem::path& model_name, const std::shared_ptr<Ranks>& ranks,
                 const nb::object& on_quantise) {
  const LogSink log = [](LogLevel level, const std::string& line) { pending_log.emplace_back(level, line); };
  EngineOptions options = {log, model_name.string(), ranks};
  options.on_quantise = [&](int64_t done, int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (!on_quantise.is_none()) on_quantise(done, total);
  };
  Engine engine = without_gil([&] { return Engine(folder, settings, options); });
  write_log();
  new (self) Engine(std::move(engine));
}

Typed<Fields> parse_json(const std::string& text) { return nb::module_::import_("json").attr("loads")(text); }

nb::typed<nb::dict, nb::str, int> allocations(const Engine& engine) {
  nb::dict result;
  for (const Allocation& block : engine.allocations()) result[block.name.c_str()] = block.bytes;
  return result;
}

bool step(Engine& engine) {
  const bool ran = interruptibly([&](const auto& poll) { return engine.step(poll); });
  write_log();
  return ran;
}

Tuple<int, List<int>, Finish> progress(const Engine& engine, Engine::RequestId id, std::size_t known_tokens) {
  const Output& output = engine.output(id);
  nb::list fresh;
  for (std::size_t i = known_tokens; i < output.output_ids.size(); ++i) fresh.append(output.output_ids[i]);
  return nb::make_tuple(output.computed_tokens, fresh, output.finish);
}

Fields counts(const Engine& engine, Engine::RequestId id) {
  const Output& output = engine.output(id);
  nb::dict fields;
  fields["cached_tokens"] = output.cached_tokens;
  fields["num_retractions"] = output.preemptions;
  fields["weight_version"] = output.weight_version;
  if (engine.settings().speculative_config.method.empty()) return fields;
  fields["spec_verify_ct"] = output.verify_steps;
  fields["spec_draft_token_num"] = output.draft_tokens;
  fields["spec_accept_token_num"] = output.accepted_tokens;
  return fields;
}

void update_from_folder(Engine& engine, const std::filesystem::path& folder,
                        const std::optional<std::string>& version) {
  without_gil([&] { engine.update_weights(folder, version); });
  write_log();
}

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using GivenTensor = std::tuple<std::string, std::string, std::vector<int64_t>, Bytes>;

void update_from_tensors(Engine& engine, const std::vector<GivenTensor>& given,
                         const std::optional<std::string>& version) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(given.size());
  for (const auto& [name, dtype, shape, bytes] : given)
    tensors.push_back({name, dtype, shape, std::as_bytes(std::span(bytes.data(), bytes.size()))});
  without_gil([&] { engine.update_weights(tensors, version); });
  write_log();
}

/// Each position is its own token, then the likeliest, then those asked for: a float32 and an int32 for each.
nb::bytes packed(const std::vector<PositionLogprobs>& positions) {
  std::vector<TokenLogprob> entries;
  for (const PositionLogprobs& position : positions) {
    entries.push_back(position.chosen);
    entries.insert(entries.end(), position.top.begin(), position.top.end());
    entries.insert(entries.end(), position.asked.begin(), position.asked.end());
  }
  return nb::bytes(static_cast<const void*>(entries.data()), entries.size() * sizeof(TokenLogprob));
}

Tuple<nb::bytes, nb::bytes> take_logprobs(Engine& engine, Engine::RequestId id) {
  const Logprobs taken = engine.take_logprobs(id);
  return nb::make_tuple(packed(taken.input), packed(taken.output));
}

CheckedRequest check(const Engine& engine, const Fields& options, const Fields& sampling) {
  Request request = read_request(options, sampling);
  // A replay is decoded whole. The rest takes less time than getting the GIL back would.
  if (!request.replay) return engine.check(std::move(request));
  return without_gil([&] { return engine.check(std::move(request)); });
}

void bind_info(nb::module_& module) {
  nb::class_<EngineInfo>(module, "EngineInfo", "What an engine runs, with every \"auto\" resolved.")
      .def_ro("model_type", &EngineInfo::model_type)
      .def_ro("device", &EngineInfo::device)
      .def_ro("experts_device", &EngineInfo::experts_device)
      .def_ro("isa", &EngineInfo::isa)
      .def_ro("dtype", &EngineInfo::dtype)
      .def_ro("kv_cache_dtype", &EngineInfo::kv_cache_dtype)
      .def_ro("indexer_kv_dtype", &EngineInfo::indexer_kv_dtype)
      .def_ro("threads", &EngineInfo::threads)
      .def_ro("layers", &EngineInfo::layers)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("context_length", &EngineInfo::context_length)
      .def_ro("max_total_tokens", &EngineInfo::max_total_tokens)
      .def_ro("bytes_per_token", &EngineInfo::bytes_per_token)
      .def_ro("indexer_bytes_per_token", &EngineInfo::indexer_bytes_per_token)
      .def_ro("selecting_layers", &EngineInfo::selecting_layers)
      .def_ro("index_heads", &EngineInfo::index_heads)
      .def_ro("index_dim", &EngineInfo::index_dim)
      .def_ro("index_groups", &EngineInfo::index_groups)
      .def_ro("index_unit", &EngineInfo::index_unit)
      .def_ro("index_unit_size", &EngineInfo::index_unit_size)
      .def_ro("index_topk", &EngineInfo::index_topk)
      .def_ro("index_keep_first", &EngineInfo::index_keep_first)
      .def_ro("index_window", &EngineInfo::index_window)
      .def_ro("expert_layers", &EngineInfo::expert_layers)
      .def_ro("experts_per_token", &EngineInfo::experts_per_token)
      .def_ro("captures_indexer_topk", &EngineInfo::captures_indexer_topk)
      .def_ro("captures_routed_experts", &EngineInfo::captures_routed_experts)
      .def_ro("max_reply_bytes", &EngineInfo::max_reply_bytes)
      .def_ro("eos_token_ids", &EngineInfo::eos_token_ids)
      .def_ro("summary", &EngineInfo::summary);
  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("nan_scores", &EngineStats::nan_scores)
      .def_ro("free_pages", &EngineStats::free_pages)
      .def_ro("total_pages", &EngineStats::total_pages)
      .def_ro("free_slots", &EngineStats::free_slots)
      .def_ro("total_slots", &EngineStats::total_slots)
      .def_ro("cached_pages", &EngineStats::cached_pages)
      .def_ro("running_requests", &EngineStats::running_requests)
      .def_ro("waiting_requests", &EngineStats::waiting_requests)
      .def_ro("capture_bytes", &EngineStats::capture_bytes)
      .def_ro("prompt_tokens", &EngineStats::prompt_tokens)
      .def_ro("cached_tokens", &EngineStats::cached_tokens)
      .def_ro("generated_tokens", &EngineStats::generated_tokens)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("restored_tokens", &EngineStats::restored_tokens)
      .def_ro("verify_steps", &EngineStats::verify_steps)
      .def_ro("draft_tokens", &EngineStats::draft_tokens)
      .def_ro("accepted_tokens", &EngineStats::accepted_tokens)
      .def_ro("pipeline_sent_bytes", &EngineStats::pipeline_sent_bytes)
      .def_ro("pipeline_received_bytes", &EngineStats::pipeline_received_bytes)
      .def_ro("peak_activation_bytes", &EngineStats::peak_activation_bytes)
      .def_ro("graph_steps", &EngineStats::graph_steps)
      .def_ro("indexer_chunk_size", &EngineStats::indexer_chunk_size)
      .def_ro("indexer_pass_rows", &EngineStats::indexer_pass_rows)
      .def_ro("indexer_passes", &EngineStats::indexer_passes);
}

void bind_ranks(nb::module_& module) {
  using Unlocked = nb::call_guard<ReleasedGil>;
  nb::class_<Ranks>(module, "Ranks", "This process's place in an MPI job.")
      .def(nb::init<int64_t>(), "count"_a, Unlocked())
      .def_prop_ro("rank", &Ranks::rank)
      .def("check", &Ranks::check)
      .def("hurry", &Ranks::hurry)
      .def("close", &Ranks::close, "reason"_a = "", Unlocked());
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_output(module);
  bind_info(module);
  bind_ranks(module);
  module.def("check_model_config", check_model_config, "folder"_a, "settings"_a);
  module.def("is_gguf", is_gguf, "path"_a);
  module.def(
      "gguf_metadata",
      [](const std::filesystem::path& path, const std::string& prefix) {
        return parse_json(open_gguf_parts(path)[0]->metadata(prefix));
      },
      "path"_a, "prefix"_a);
  module.attr("MAX_GGUF_HEADER_BYTES") = kMaxGgufHeaderBytes;
  nb::class_<CheckedRequest>(module, "CheckedRequest")
      .def_prop_ro("most_new_tokens", &CheckedRequest::most_new_tokens)
      .def("capture_bytes", &CheckedRequest::capture_bytes, "new_tokens"_a);
  nb::class_<Engine>(module, "Engine")
      .def("__init__", make_engine, "folder"_a, "settings"_a, "name"_a, "ranks"_a.none() = nb::none(),
           "on_quantise"_a.none() = nb::none())
      .def("check", check, "options"_a, "sampling"_a, nb::keep_alive<0, 1>())
      .def("submit", [](Engine& engine, CheckedRequest& request) { return engine.submit(std::move(request)); })
      .def("advanced", &Engine::advanced)
      .def("step", step)
      .def("follow", [](Engine& engine) { interruptibly([&](const auto& poll) { engine.follow(poll); }); })
      .def("progress", progress)
      .def("counts", counts, "What a reply's meta_info says of the request so far.")
      .def("update_weights", update_from_folder, "folder"_a, "version"_a.none())
      .def("update_tensors", update_from_tensors, "tensors"_a, "version"_a.none())
      .def("take_logprobs", take_logprobs)
      .def("check_weights", &Engine::check_weights)
      .def("release", &Engine::release, "id"_a, "kept_tokens"_a.none() = nb::none())
      .def("flush_cache", &Engine::flush_cache)
      .def("retract", &Engine::retract)
      .def_prop_ro("info", &Engine::info, nb::rv_policy::copy)
      .def_prop_ro("settings", [](const Engine& engine) { return parse_json(engine.settings().to_json()); })
      .def_prop_ro("plan", [](const Engine& engine) { return parse_json(engine.plan().to_json()); })
      .def_prop_ro("allocations", allocations)
      .def_prop_ro("stats", &Engine::stats);
}

}  // namespace fulmen::python
