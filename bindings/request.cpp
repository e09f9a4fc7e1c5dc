#include "fulmen/request.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <variant>

#include "arrays.h"
#include "base/json_extent.h"
#include "base/names.h"
#include "base/quantities.h"
#include "capture/file.h"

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

void read_value(std::string_view name, nb::handle object, std::optional<Trace>& trace) {
  if (!nb::isinstance<Trace>(object)) fail(name, " must be a fulmen.Trace");
  trace = nb::cast<Trace>(object);
}

void read_value(std::string_view name, nb::handle object, std::string& text) {
  if (!nb::try_cast(object, text)) fail(name, " must be a string");
}

/// Whatever the callable raises ends only its own request, Ctrl-C excepted.
void read_value(std::string_view name, nb::handle object, TokenConstraint& constraint) {
  if (PyCallable_Check(object.ptr()) == 0) fail(name, " must be callable");
  const std::shared_ptr<PyObject> callable(object.inc_ref().ptr(),
                                           [](PyObject* held) { with_gil([&] { Py_DECREF(held); }); });
  constraint = [callable](std::span<const int32_t> fresh) {
    std::vector<uint8_t> mask;
    with_gil([&] {
      try {
        // No nb::object may be alive while Python runs: a thread that is ended there would free it without the GIL.
        PyObject* const tokens = nb::cast(std::vector(fresh.begin(), fresh.end())).release().ptr();
        const nb::object result = nb::steal(PyObject_CallFunction(callable.get(), "(N)", tokens));
        if (!result.is_valid()) throw nb::python_error();
        const nb::bytes bits(result);
        mask.assign(bits.c_str(), bits.c_str() + bits.size());
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        fail(nb::str(error.value()).c_str());
      }
    });
    return mask;
  };
}

/// JSON has only strings for keys.
void read_value(std::string_view name, nb::handle object, std::map<int64_t, double>& biases) {
  if (!nb::isinstance<nb::dict>(object)) fail(name, " must map token ids to numbers");
  for (const auto& [key, value] : nb::borrow<nb::dict>(object)) {
    const nb::bytes text(nb::str(key).attr("encode")("ascii", "replace"));
    read_value(concat("a value of ", name), value, biases[parse_count(concat("a token of ", name), text.c_str())]);
  }
}

using Field = std::variant<bool*, std::string*, int64_t*, double*, std::optional<int64_t>*, std::vector<int64_t>*,
                           std::vector<int32_t>*, std::optional<Trace>*, std::map<int64_t, double>*, TokenConstraint*>;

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

template <class T>
nb::ndarray<nb::numpy, const T> flat_view(const std::vector<T>& values) {
  return {values.data(), {values.size()}};
}

nb::bytes read_rows(TraceReader& reader, int64_t begin, int64_t end, bool experts) {
  std::vector<int32_t> values;
  for (int64_t row = begin; row < end; ++row) {
    const std::span<const int32_t> found = experts ? reader.experts(row) : reader.selections(row);
    values.insert(values.end(), found.begin(), found.end());
  }
  return nb::bytes(static_cast<const void*>(values.data()), values.size() * sizeof(int32_t));
}

nb::bytes trace_piece(const Trace& trace, std::size_t index) {
  std::string buffer = index == 0 ? capture::head_of(trace) : "";
  const std::string_view piece = index == 0 ? buffer : trace.blocks().at(index - 1)->load(buffer);
  return nb::bytes(piece.data(), piece.size());
}

JsonExtent measure(std::string_view text) {
  constexpr std::size_t kQuickBytes = 1 << 16;
  return text.size() < kQuickBytes ? measure_json(text) : without_gil([&] { return measure_json(text); });
}

}  // namespace

Request read_request(const Fields& options, const Fields& sampling) {
  Request request;
  read_fields("request field", options,
              {{"input_ids", &request.input_ids},
               {"return_logprob", &request.return_logprob},
               {"logprob_start_len", &request.logprob_start_len},
               {"top_logprobs_num", &request.top_logprobs_num},
               {"return_indexer_topk", &request.return_indexer_topk},
               {"indexer_topk_start_len", &request.indexer_topk_start_len},
               {"indexer_topk_end_len", &request.indexer_topk_end_len},
               {"indexer_topk_layers", &request.indexer_topk_layers},
               {"routed_experts_start_len", &request.routed_experts_start_len},
               {"compact_capture", &request.compact_capture},
               {"replay", &request.replay},
               {"caller_stops", &request.caller_stops},
               {"constraint", &request.constraint},
               {"cache_salt", &request.cache_salt},
               {"token_ids_logprob", &request.token_ids_logprob},
               {"return_routed_experts", &request.return_routed_experts},
               {"return_logits", &request.return_logits},
               {"return_draft_logits", &request.return_draft_logits},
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
               {"logit_bias", &params.logit_bias},
               {"ignore_eos", &params.ignore_eos}},
              {"stop", "no_stop_trim", "skip_special_tokens"});
  return request;
}

void bind_output(nb::module_& module) {
  nb::enum_<Finish>(module, "Finish")
      .value("running", Finish::running)
      .value("stop", Finish::stop)
      .value("length", Finish::length)
      .value("abort", Finish::abort);
  nb::enum_<AbortCause>(module, "AbortCause")
      .value("engine", AbortCause::engine)
      .value("request", AbortCause::request)
      .value("new_weights", AbortCause::new_weights);
  nb::class_<TraceReader>(module, "TraceReader", "Decodes a trace's rows in order, on one thread at a time.")
      .def(nb::init<Trace>())
      .def("read", read_rows, "begin"_a, "end"_a, "experts"_a);
  module.def("trace_pieces", [](const Trace& trace) { return trace.blocks().size() + 1; });
  module.def("trace_piece", trace_piece, "One part of what Trace.to_bytes returns.");
  nb::class_<JsonExtent>(module, "JsonExtent")
      .def("__init__",
           [](JsonExtent* self, const nb::bytes& text) {
             new (self) JsonExtent(measure(std::string_view(text.c_str(), text.size())));
           })
      .def_ro("values", &JsonExtent::values)
      .def_ro("numbers", &JsonExtent::numbers)
      .def_ro("depth", &JsonExtent::depth)
      .def_ro("longest", &JsonExtent::longest);
  nb::class_<DraftLogits>(module, "DraftLogits")
      .def_ro("length", &DraftLogits::length)
      .def_ro("depth", &DraftLogits::depth)
      .def_ro("logits", &DraftLogits::logits);
  nb::class_<Output>(module, "Output")
      .def_ro("draft_logits", &Output::draft_logits)
      .def_ro("finish", &Output::finish)
      .def_ro("abort_cause", &Output::abort_cause)
      .def_ro("error", &Output::error)
      .def_ro("cached_tokens", &Output::cached_tokens)
      .def_ro("trace", &Output::trace, nb::rv_policy::copy)
      .def_prop_ro("indexer_topk", [](const Output& output) { return flat_view(output.choices.indexer_topk); })
      .def_prop_ro("routed_experts", [](const Output& output) { return flat_view(output.choices.routed_experts); })
      .def_prop_ro("logits", [](const Output& output) { return flat_view(output.logits); });
}

}  // namespace fulmen::python
