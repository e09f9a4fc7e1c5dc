#include "fulmen/settings.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/names.h"
#include "base/quantities.h"
#include "checkpoint/json.h"
#include "fulmen/plan.h"
#include "module.h"
#include "settings/speculation.h"

namespace fulmen::python {
namespace {

using namespace nb::literals;

using Pairs = std::vector<std::pair<std::string, std::optional<std::string>>>;

template <class Settings>
std::vector<std::string> apply_pairs(Settings& settings, const Pairs& pairs) {
  std::vector<Assignment> assignments;
  for (const auto& [name, value] : pairs) assignments.push_back({name, value});
  return settings.apply(assignments);
}

bool has_draft_model(const EngineSettings& settings) {
  return Speculation(settings.speculative_config).method == DraftMethod::draft_model;
}

/// It holds the one spelling of its choice, so that the deprecated one warns here and not again.
void make_attention_config(AttentionConfig* self, nb::handle dtype, nb::handle use_fp4, const nb::kwargs& unknown) {
  EngineSettings settings;
  const auto set = [&](nb::handle name, nb::handle value) {
    const Pairs pair = {{concat("attention_config.", nb::str(name).c_str()),
                         value.is_none() ? std::nullopt : std::optional<std::string>(nb::str(value).c_str())}};
    apply_pairs(settings, pair);
  };
  set(nb::str("indexer_kv_dtype"), dtype);
  set(nb::str("use_fp4_indexer_cache"), use_fp4);
  for (const auto& [name, value] : unknown) set(name, value);
  AttentionConfig& config = settings.attention_config;
  const std::string warning = config.deprecation();
  if (!warning.empty() && PyErr_WarnEx(PyExc_DeprecationWarning, warning.c_str(), 1) != 0) throw nb::python_error();
  new (self) AttentionConfig{config.resolve_indexer_kv_dtype("auto"), config.use_fp4_indexer_cache};
}

void bind_attention_config(nb::module_& module) {
  nb::class_<AttentionConfig>(module, "AttentionConfig", "The indexer cache's dtype, under vLLM's names.")
      .def("__init__", make_attention_config, "indexer_kv_dtype"_a.none() = "auto",
           "use_fp4_indexer_cache"_a = nb::none(), "unknown"_a,
           nb::sig("def __init__(self, indexer_kv_dtype: str = 'auto', use_fp4_indexer_cache: bool | None = None)"
                   " -> None"))
      .def_ro("indexer_kv_dtype", &AttentionConfig::indexer_kv_dtype)
      .def_ro("use_fp4_indexer_cache", &AttentionConfig::use_fp4_indexer_cache)
      .def("resolve_indexer_kv_dtype", &AttentionConfig::resolve_indexer_kv_dtype, "default"_a,
           "The dtype in use, given the one that auto means for the model.")
      .def("compute_hash", &AttentionConfig::compute_hash, "Equal for every spelling of one choice.")
      .def(
          "__eq__",
          [](const AttentionConfig& a, const AttentionConfig& b) { return a.compute_hash() == b.compute_hash(); },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const AttentionConfig& config) { return std::hash<std::string>()(config.compute_hash()); })
      .def("__reduce__",
           [](nb::handle self) -> Tuple<nb::any, nb::any> {
             return nb::make_tuple(self.type(), nb::make_tuple(self.attr("indexer_kv_dtype")));
           })
      .def("__repr__", [](const AttentionConfig& config) {
        return concat("AttentionConfig(indexer_kv_dtype='", config.indexer_kv_dtype, "')");
      });
}

/// A model's JSON files are decoded as every other text file is.
std::string decode_in_python(std::string_view bytes, const std::filesystem::path& path) {
  std::string text;
  with_gil([&] {
    try {
      // No nb::object may be alive while Python runs: a thread that is ended there would free it without the GIL.
      const nb::handle module = nb::module_::import_("fulmen.textfile").release();
      PyObject* const data = nb::bytes(bytes.data(), bytes.size()).release().ptr();
      PyObject* const source = nb::repr(nb::steal(PyUnicode_DecodeFSDefault(path.c_str()))).release().ptr();
      const nb::object result = nb::steal(PyObject_CallMethod(module.ptr(), "decode_text", "NN", data, source));
      module.dec_ref();
      if (!result.is_valid()) throw nb::python_error();
      text = nb::cast<std::string>(result);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_ValueError)) throw;
      fail(nb::str(error.value()).c_str());
    }
  });
  return text;
}

}  // namespace

void bind_settings(nb::module_& module) {
  set_text_decoder(decode_in_python);
  bind_attention_config(module);
  nb::class_<SettingInfo>(module, "SettingInfo")
      .def_ro("name", &SettingInfo::name)
      .def_ro("help", &SettingInfo::help)
      .def_ro("is_switch", &SettingInfo::is_switch)
      .def_ro("aliases", &SettingInfo::aliases)
      .def_ro("opposites", &SettingInfo::opposites);
  module.def("are_opposed", are_opposed);
  module.def("describe_settings", describe_settings);
  module.def("describe_deployment_settings", describe_deployment_settings);
  nb::class_<EngineSettings>(module, "EngineSettings")
      .def_ro("quantization", &EngineSettings::quantization)
      .def(nb::init<>())
      .def("apply", apply_pairs<EngineSettings>)
      .def_ro("attention_config", &EngineSettings::attention_config)
      .def_ro("tool_call_parser", &EngineSettings::tool_call_parser)
      .def_ro("reasoning_parser", &EngineSettings::reasoning_parser)
      .def_ro("chat_template", &EngineSettings::chat_template)
      .def_ro("default_chat_template_kwargs", &EngineSettings::default_chat_template_kwargs)
      .def_prop_ro("has_draft_model", has_draft_model)
      .def_ro("threads", &EngineSettings::threads)
      .def_ro("pipeline_parallel_size", &EngineSettings::pipeline_parallel_size)
      .def("to_json", &EngineSettings::to_json)
      .def("deprecation", [](const EngineSettings& settings) { return settings.attention_config.deprecation(); });
  nb::class_<PlanSettings>(module, "PlanSettings")
      .def(nb::init<>())
      .def("apply", apply_pairs<PlanSettings>)
      .def(
          "to_json", [](const PlanSettings& settings) { return settings.engine.to_json(); }, "Of the engine's part.")
      .def_prop_ro("has_draft_model",
                   [](const PlanSettings& settings) {
                     return lower_case(settings.deployment.engine) == "fulmen" && has_draft_model(settings.engine);
                   })
      .def("deprecation", [](const PlanSettings& settings) { return settings.engine.attention_config.deprecation(); });
  module.def("bytes_text", bytes_text);
  module.def("plan_memory", [](const std::filesystem::path& path, const PlanSettings& settings) {
    return plan_memory(path, settings).to_json();
  });
}

}  // namespace fulmen::python
