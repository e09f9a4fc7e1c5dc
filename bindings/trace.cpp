#include "fulmen/trace.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "base/atomic_file.h"
#include "capture/analysis.h"
#include "capture/file.h"
#include "capture/trace_batch.h"

namespace fulmen::python {
namespace {

using namespace nb::literals;

std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

std::vector<int32_t> integers(std::string_view name, nb::handle object) {
  if (object.is_none()) return {};
  const Input<int32_t> input(name, object, {{"count"}});
  return {input.values().begin(), input.values().end()};
}

Trace from_arrays(nb::handle selections, nb::handle experts, int64_t groups, std::string_view unit, int64_t unit_size,
                  int64_t expert_count, int64_t first_row, nb::handle token_ids, std::string settings,
                  nb::handle layer_ids) {
  TraceShape shape = {.groups = check_range("groups", groups, 1, kMaxIndex),
                      .unit = parse_trace_unit(unit),
                      .unit_size = unit_size,
                      .expert_count = expert_count};
  std::optional<Input<int32_t>> chosen;
  std::optional<Input<int32_t>> routed;
  int64_t rows = -1;
  if (!selections.is_none()) {
    const Input<int32_t>& array = chosen.emplace("the array", selections);
    if (array.rank() == 4) {
      array.require({{"rows"}, {"layers"}, {"groups", groups == 1 ? -1 : groups}, {"k"}});
      shape.groups = array.size(2);
      shape.k = array.size(3);
    } else {
      array.require({{"rows"}, {"layers"}, {"k"}});
      if (array.size(2) % groups != 0) fail("a layer's ", array.size(2), " values are not ", groups, " equal groups");
      shape.k = array.size(2) / groups;
    }
    rows = array.size(0);
    shape.layers = array.size(1);
  }
  if (!experts.is_none()) {
    const Input<int32_t>& array = routed.emplace("experts", experts);
    array.require({{"rows", rows}, {"expert layers"}, {"experts per token"}});
    rows = array.size(0);
    shape.expert_layers = array.size(1);
    shape.experts_per_token = array.size(2);
  }
  const TraceLabels labels = {first_row, integers("token_ids", token_ids), std::move(settings),
                              integers("layer_ids", layer_ids)};
  const auto values = [](const auto& input) { return input ? input->values() : std::span<const int32_t>(); };
  return without_gil([&] { return Trace::from_arrays(shape, rows, values(chosen), values(routed), labels); });
}

NumpyArray<int32_t> decode(const Trace& trace, int64_t begin, int64_t end, bool experts) {
  const TraceShape& shape = trace.shape();
  const int64_t rows = check_range("end", end, check_range("begin", begin, 0, kMaxIndex), kMaxIndex) - begin;
  const int64_t layers = experts ? shape.expert_layers : shape.layers;
  const int64_t width = experts ? shape.experts_per_token : shape.groups * shape.k;
  const Result result("int32", {rows, layers, width});
  const std::span out(result.data<int32_t>(), rows * layers * width);
  without_gil([&] { experts ? trace.decode_experts(begin, end, out) : trace.decode_selections(begin, end, out); });
  return result.array;
}

Fields summary_of(const Trace& trace) {
  const TraceSummary found = interruptibly([&](Poll poll) { return summarize(trace, poll); });
  return dict_of("bytes"_a = found.bytes, "raw_bytes"_a = found.raw_bytes, "indices"_a = found.indices,
                 "bits_per_index"_a = found.bits_per_index, "full_lists"_a = found.full_lists,
                 "repeated_lists"_a = found.repeated_lists, "row_overlap"_a = found.row_overlap,
                 "layer_overlap"_a = found.layer_overlap, "non_causal_rows"_a = found.non_causal_rows,
                 "first_non_causal_row"_a = found.first_non_causal_row);
}

Fields sample_of(const Trace& trace, int64_t max_indices) {
  const TraceSample found = interruptibly([&](Poll poll) { return sample(trace, max_indices, poll); });
  return dict_of("rows"_a = found.rows, "layers"_a = found.layers, "universe"_a = found.universe,
                 "lists"_a = bytes_of(found.lists));
}

Fields diff_of(const Trace& first, const Trace& second) {
  const TraceDiff found = interruptibly([&](Poll poll) { return diff(first, second, poll); });
  nb::list layers;
  for (const LayerDiff& layer : found.layers) {
    layers.append(dict_of("layer"_a = layer.layer, "overlap"_a = layer.overlap,
                          "differing_rows"_a = layer.differing_rows,
                          "first_differing_row"_a = layer.first_differing_row));
  }
  nb::object divergence = nb::none();
  if (const auto& at = found.divergence) {
    divergence = dict_of("row"_a = at->row, "layer"_a = at->layer, "group"_a = at->group, "only_first"_a = at->first,
                         "only_second"_a = at->second);
  }
  nb::object expert_divergence = nb::none();
  if (const auto& at = found.expert_divergence) {
    expert_divergence =
        dict_of("row"_a = at->row, "layer"_a = at->layer, "first"_a = at->first, "second"_a = at->second);
  }
  return dict_of("same"_a = found.same, "first_row"_a = found.first_row, "rows"_a = found.rows,
                 "mismatches"_a = found.mismatches, "notes"_a = found.notes, "layers"_a = layers,
                 "first_divergence"_a = divergence, "differing_expert_rows"_a = found.differing_expert_rows,
                 "first_expert_divergence"_a = expert_divergence);
}

NumpyArray<int32_t> pack(const TraceBatch& batch, int64_t layer, nb::handle cu_seqlens, nb::handle cu_seqlens_padded,
                         bool experts) {
  const Input<int64_t> tokens("cu_seqlens", cu_seqlens, {{"sequences + 1"}});
  const Input<int64_t> padded("cu_seqlens_padded", cu_seqlens_padded, {{"sequences + 1"}});
  const Packing packing = {tokens.values(), padded.values()};
  const int64_t rows = batch.rows(packing);
  const int64_t width = experts ? batch.shape().experts_per_token : batch.shape().groups * batch.shape().k;
  const Result result("int32", {rows, width});
  const std::span out(result.data<int32_t>(), rows * width);
  without_gil([&] { experts ? batch.pack_experts(layer, packing, out) : batch.pack_selections(layer, packing, out); });
  return result.array;
}

}  // namespace

void bind_trace(nb::module_& module) {
  module.attr("TRACE_MAGIC") = bytes_of(capture::kMagic);
  nb::class_<TraceShape>(module, "TraceShape")
      .def_ro("layers", &TraceShape::layers)
      .def_ro("groups", &TraceShape::groups)
      .def_ro("k", &TraceShape::k)
      .def_prop_ro("unit", [](const TraceShape& shape) { return name_of(shape.unit); })
      .def_ro("unit_size", &TraceShape::unit_size)
      .def_ro("expert_layers", &TraceShape::expert_layers)
      .def_ro("experts_per_token", &TraceShape::experts_per_token)
      .def_ro("expert_count", &TraceShape::expert_count)
      .def("__str__", &TraceShape::text);

  // Paths are bytes, as os.fsencode gives them. Rows are positions in the request.
  nb::class_<Trace>(module, "Trace", "The C++ side of fulmen.Trace.")
      .def_static("from_arrays", from_arrays, "selections"_a.none(), "experts"_a.none(), "groups"_a, "unit"_a,
                  "unit_size"_a, "expert_count"_a, "first_row"_a, "token_ids"_a.none(), "settings"_a,
                  "layer_ids"_a.none())
      .def_static("from_bytes",
                  [](const nb::bytes& bytes, const std::string& name) {
                    std::string copy = string_of(bytes);
                    return without_gil([&] { return Trace::from_bytes(std::move(copy), name); });
                  })
      .def_static(
          "open",
          [](const nb::bytes& path) { return without_gil([name = string_of(path)] { return Trace::open(name); }); })
      .def_static("join",
                  [](const std::vector<Trace>& turns) { return without_gil([&] { return Trace::join(turns); }); })
      .def_prop_ro("shape", &Trace::shape)
      .def_prop_ro("first_row", &Trace::first_row)
      .def_prop_ro("end_row", &Trace::end_row)
      .def_prop_ro("token_ids", [](const Trace& trace) { return trace.labels().token_ids; })
      .def_prop_ro("settings", [](const Trace& trace) { return bytes_of(trace.labels().settings); })
      .def_prop_ro("layer_ids", [](const Trace& trace) { return trace.labels().layer_ids; })
      .def_prop_ro("file_bytes", &Trace::file_bytes)
      .def("slice", [](const Trace& trace, int64_t begin,
                       int64_t end) { return without_gil([&] { return trace.slice(begin, end); }); })
      .def("select_layers",
           [](const Trace& trace, nb::handle layers) {
             return without_gil([&, chosen = integers("layers", layers)] { return trace.select_layers(chosen); });
           })
      .def("without_experts", [](const Trace& trace) { return without_gil([&] { return trace.without_experts(); }); })
      .def("decode", decode, "begin"_a, "end"_a, "experts"_a = false)
      .def("to_bytes", [](const Trace& trace) { return bytes_of(without_gil([&] { return trace.to_bytes(); })); })
      .def("save", [](const Trace& trace,
                      const nb::bytes& path) { without_gil([&, name = string_of(path)] { trace.save(name); }); })
      .def("summary", summary_of)
      .def("sample", sample_of)
      .def("diff", diff_of);
  nb::class_<TraceBatch>(module, "TraceBatch", "The C++ side of fulmen.torch.TraceBatch.")
      .def("__init__",
           [](TraceBatch* self, const std::vector<Trace>& traces) {
             interruptibly([&](Poll poll) { new (self) TraceBatch(traces, poll); });
           })
      .def_prop_ro("shape", &TraceBatch::shape)
      .def("layer", &TraceBatch::layer)
      .def("pack", pack, "layer"_a, "cu_seqlens"_a, "cu_seqlens_padded"_a, "experts"_a);
  module.def("check_writable", [](const nb::bytes& path) { AtomicFile::check(string_of(path)); });
  module.def("write_atomically", [](const nb::bytes& path, const nb::typed<nb::iterable, nb::bytes>& chunks) {
    AtomicFile file(string_of(path));
    for (const nb::handle chunk : chunks) {
      const auto bytes = nb::cast<nb::bytes>(chunk);
      without_gil([&file, view = std::string_view(bytes.c_str(), bytes.size())] { file.write(view); });
    }
    without_gil([&] { file.commit(); });
  });
}

}  // namespace fulmen::python
