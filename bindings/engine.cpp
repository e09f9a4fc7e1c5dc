#include "fulmen/engine.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <variant>

#include "arrays.h"
#include "base/names.h"

namespace fulmen::python {
namespace {

using namespace nb::literals;

template <class T>
void read_value(std::string_view name, nb::handle object, T& value) {
  if (nb::isinstance<nb::bool_>(object) != std::is_same_v<T, bool> || !nb::try_cast(object, value)) {
    const char* kind = std::is_same_v<T, double> ? "a number" : "a whole number that fits in a signed 64-bit integer";
    fail(name, " is ", nb::repr(object).c_str(), "; it must be ", std::is_same_v<T, bool> ? "True or False" : kind);
  }
}

template <class T>
void read_value(std::string_view name, nb::handle object, std::vector<T>& values) {
  const Input<T> input(name, object, {{"n"}});
  values.assign(input.values().begin(), input.values().end());
}

using Field =
    std::variant<bool*, int64_t*, double*, std::optional<int64_t>*, std::vector<int64_t>*, std::vector<int32_t>*>;

/// Sets fields from a dict; None keeps a default. `elsewhere` are valid names that the Python side has taken out.
void read_fields(std::string_view what, const nb::dict& given,
                 const std::vector<std::pair<std::string_view, Field>>& fields,
                 std::vector<std::string_view> elsewhere = {}) {
  for (const auto& entry : given) {
    const std::string name = nb::str(entry.first).c_str();
    const auto field =
        std::find_if(fields.begin(), fields.end(), [&](const auto& known) { return known.first == name; });
    if (field == fields.end()) {
      for (const auto& known : fields) elsewhere.push_back(known.first);
      fail_unknown_name(what, name, elsewhere);
    }
    if (!entry.second.is_none())
      std::visit([&](auto* target) { read_value(name, entry.second, *target); }, field->second);
  }
}

Request read_request(const nb::dict& options, const nb::dict& sampling) {
  Request request;
  read_fields("request field", options,
              {{"input_ids", &request.input_ids},
               {"return_logprob", &request.return_logprob},
               {"logprob_start_len", &request.logprob_start_len},
               {"top_logprobs_num", &request.top_logprobs_num},
               {"return_indexer_topk", &request.return_indexer_topk},
               {"indexer_topk_start_len", &request.choices_start_len},
               {"return_routed_experts", &request.return_routed_experts},
               {"return_logits", &request.return_logits},
               {"indexer_topk", &request.forced.indexer_topk},
               {"routed_experts", &request.forced.routed_experts}});
  SamplingParams& params = request.sampling;
  read_fields("sampling parameter", sampling,
              {{"max_new_tokens", &params.max_new_tokens},
               {"min_new_tokens", &params.min_new_tokens},
               {"temperature", &params.temperature},
               {"top_p", &params.top_p},
               {"top_k", &params.top_k},
               {"min_p", &params.min_p},
               {"frequency_penalty", &params.frequency_penalty},
               {"presence_penalty", &params.presence_penalty},
               {"repetition_penalty", &params.repetition_penalty},
               {"seed", &params.seed},
               {"sampling_seed", &params.seed},
               {"stop_token_ids", &params.stop_token_ids},
               {"ignore_eos", &params.ignore_eos}},
              {"stop", "no_stop_trim", "skip_special_tokens"});
  return request;
}

/// Runs without the GIL, and takes it back now and then so that Ctrl-C interrupts a long pass.
bool step(Engine& engine) {
  using Clock = std::chrono::steady_clock;
  auto last_check = Clock::now();
  const ReleasedGil unlocked;
  return engine.step([&] {
    if (Clock::now() - last_check < std::chrono::milliseconds(50)) return;
    unlocked.check_signals();
    last_check = Clock::now();
  });
}

nb::tuple progress(const Engine& engine, Engine::RequestId id, std::size_t known_tokens) {
  const Output& output = engine.output(id);
  nb::list fresh;
  for (std::size_t i = known_tokens; i < output.output_ids.size(); ++i) fresh.append(output.output_ids[i]);
  return nb::make_tuple(output.computed_tokens, fresh, output.finish != Finish::running);
}

template <class T>
nb::ndarray<nb::numpy, const T> flat_view(const std::vector<T>& values) {
  return {values.data(), {values.size()}};
}

void bind_output(nb::module_& module) {
  nb::enum_<Finish>(module, "Finish")
      .value("running", Finish::running)
      .value("stop", Finish::stop)
      .value("length", Finish::length)
      .value("abort", Finish::abort);
  nb::class_<TokenLogprob>(module, "TokenLogprob")
      .def_ro("logprob", &TokenLogprob::logprob)
      .def_ro("token", &TokenLogprob::token);
  nb::class_<PositionLogprobs>(module, "PositionLogprobs")
      .def_ro("chosen", &PositionLogprobs::chosen)
      .def_ro("top", &PositionLogprobs::top);
  nb::class_<Output>(module, "Output")
      .def_ro("output_ids", &Output::output_ids)
      .def_ro("finish", &Output::finish)
      .def_ro("error", &Output::error)
      .def_ro("input_logprobs", &Output::input_logprobs)
      .def_ro("output_logprobs", &Output::output_logprobs)
      .def_prop_ro("indexer_topk", [](const Output& output) { return flat_view(output.choices.indexer_topk); })
      .def_prop_ro("routed_experts", [](const Output& output) { return flat_view(output.choices.routed_experts); })
      .def_prop_ro("logits", [](const Output& output) { return flat_view(output.logits); });
}

void bind_info(nb::module_& module) {
  nb::class_<EngineInfo>(module, "EngineInfo", "What an engine runs, with every \"auto\" resolved.")
      .def_ro("model_type", &EngineInfo::model_type)
      .def_ro("isa", &EngineInfo::isa)
      .def_ro("dtype", &EngineInfo::dtype)
      .def_ro("kv_cache_dtype", &EngineInfo::kv_cache_dtype)
      .def_ro("indexer_kv_dtype", &EngineInfo::indexer_kv_dtype)
      .def_ro("threads", &EngineInfo::threads)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("context_length", &EngineInfo::context_length)
      .def_ro("max_total_tokens", &EngineInfo::max_total_tokens)
      .def_ro("bytes_per_token", &EngineInfo::bytes_per_token)
      .def_ro("indexer_bytes_per_token", &EngineInfo::indexer_bytes_per_token)
      .def_ro("selecting_layers", &EngineInfo::selecting_layers)
      .def_ro("index_topk", &EngineInfo::index_topk)
      .def_ro("index_keep_first", &EngineInfo::index_keep_first)
      .def_ro("index_window", &EngineInfo::index_window)
      .def_ro("expert_layers", &EngineInfo::expert_layers)
      .def_ro("experts_per_token", &EngineInfo::experts_per_token)
      .def_ro("captures_indexer_topk", &EngineInfo::captures_indexer_topk);
  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("nan_scores", &EngineStats::nan_scores)
      .def_ro("free_pages", &EngineStats::free_pages)
      .def_ro("total_pages", &EngineStats::total_pages);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_output(module);
  bind_info(module);
  nb::class_<SettingInfo>(module, "SettingInfo")
      .def_ro("name", &SettingInfo::name)
      .def_ro("help", &SettingInfo::help)
      .def_ro("is_switch", &SettingInfo::is_switch);
  module.def("describe_settings", describe_settings);
  nb::class_<EngineSettings>(module, "EngineSettings").def(nb::init<>()).def("set", &EngineSettings::set);
  module.def("check_model_config", check_model_config, "folder"_a, "settings"_a);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const std::filesystem::path&, const EngineSettings&>(), nb::call_guard<ReleasedGil>())
      .def("submit", [](Engine& engine, const nb::dict& options,
                        const nb::dict& sampling) { return engine.submit(read_request(options, sampling)); })
      .def("step", step)
      .def("progress", progress)
      .def("output", &Engine::output, nb::rv_policy::copy)
      .def("release", &Engine::release)
      .def_prop_ro("info", &Engine::info, nb::rv_policy::copy)
      .def_prop_ro("stats", &Engine::stats);
}

}  // namespace fulmen::python
