#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "arrays.h"
#include "fulmen/select.h"

namespace fulmen::python {
namespace {

using namespace nb::literals;

/// NaNs are reported one way or the other.
nb::object with_nan_count(const Result& selected, const SelectStats& stats, bool return_nan_count) {
  if (return_nan_count) return nb::make_tuple(selected.array, stats.nan_scores);
  if (stats.nan_scores > 0) {
    const std::string message = concat(stats.nan_scores, " scores were NaN and were not selected");
    if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw nb::python_error();
  }
  return selected.array;
}

nb::object top_k_rows(nb::handle scores_object, int64_t k, nb::handle lengths_object, std::optional<int64_t> threads,
                      const std::optional<std::string>& isa, bool return_nan_count) {
  const Input<float> scores("scores", scores_object, {{"rows"}, {"n"}});
  std::optional<Input<int32_t>> lengths;
  if (!lengths_object.is_none()) lengths.emplace("lengths", lengths_object).require({{"rows", scores.size(0)}});
  const Result selected("int32", {scores.size(0), check_range("k", k, 1, kMaxIndex)});
  const TopKParams params = {.scores = scores.data(),
                             .lengths = lengths ? lengths->data() : nullptr,
                             .rows = scores.size(0),
                             .columns = scores.size(1),
                             .row_stride = scores.size(1),
                             .k = k,
                             .selected = selected.data<int32_t>()};
  const SelectStats stats = without_gil([&] { return top_k(thread_context(threads, isa), params); });
  return with_nan_count(selected, stats, return_nan_count);
}

nb::object select_rows(nb::handle q_object, nb::handle weights_object, const KeyCache& cache, nb::handle lengths_object,
                       int64_t k, nb::handle page_table, nb::handle requests, int64_t keep_first, int64_t keep_last,
                       std::optional<int64_t> block_size, std::optional<int64_t> threads,
                       const std::optional<std::string>& isa, bool return_nan_count) {
  const Input<float> q("q", q_object, {{"rows"}, {"heads"}, {"dim", cache.view().dim}});
  const int64_t rows = q.size(0);
  std::optional<Input<float>> weights;
  if (weights_object.is_none() != block_size.has_value())
    fail("give weights, or else a block_size, whose scorer has none");
  if (!block_size) weights.emplace("weights", weights_object).require({{"rows", rows}, {"heads", q.size(1)}});
  const Input<int32_t> lengths("lengths", lengths_object, {{"rows", rows}});
  const PageTableInput table(page_table, requests, rows);
  SelectParams params = {.queries = q.data(),
                         .weights = weights ? weights->data() : nullptr,
                         .lengths = lengths.data(),
                         .rows = rows,
                         .heads = q.size(1),
                         .keys = cache.view(),
                         .table = table.view(),
                         .k = check_range("k", k, 1, kMaxIndex),
                         .block_size = block_size ? check_range("block_size", *block_size, 1, kMaxIndex) : 0,
                         .keep_first = keep_first,
                         .keep_last = keep_last};
  const Result selected("int32", {rows, checked_product("the result", params.groups(), k)});
  params.selected = selected.data<int32_t>();
  const SelectStats stats = without_gil([&] { return select(thread_context(threads, isa), params); });
  return with_nan_count(selected, stats, return_nan_count);
}

nb::tuple quantize_rows(nb::handle x_object, std::string_view dtype_name) {
  const KeyDtype dtype = parse_key_dtype(dtype_name);
  const Input<float> x("x", x_object, {{"rows"}, {"dim"}});
  const KeyBytes bytes = key_bytes(dtype, x.size(1));
  const Result values("uint8", {x.size(0), bytes.values});
  const Result scales("uint8", {x.size(0), bytes.scales});
  quantize(dtype, x.data(), x.size(0), x.size(1), values.data<std::byte>(), scales.data<std::byte>());
  return nb::make_tuple(values.array, dtype == KeyDtype::fp8 ? scales.array.attr("view")("float32") : scales.array);
}

KeyCache cache_from_keys(nb::handle keys_object, std::string_view dtype, int64_t page_size) {
  const Input<float> keys("keys", keys_object, {{"n"}, {"dim"}});
  return KeyCache::from_keys(keys.data(), keys.size(0), keys.size(1), parse_key_dtype(dtype), page_size);
}

void store(KeyCache& cache, nb::handle slots_object, nb::handle keys_object) {
  const Input<int64_t> slots("slots", slots_object, {{"n"}});
  const Input<float> keys("keys", keys_object, {{"n", slots.size(0)}, {"dim", cache.view().dim}});
  cache.store(slots.values(), keys.data());
}

nb::ndarray<nb::numpy, uint8_t> page_bytes(const KeyCache& cache) {
  const Pages& pages = cache.view().pages;
  return {pages.data, {static_cast<std::size_t>(pages.count), static_cast<std::size_t>(pages.stride)}};
}

}  // namespace

void bind_indexer(nb::module_& module) {
  nb::class_<KeyCache>(module, "KeyCache", "Indexer keys in pages, with the bytes that vLLM and DeepGEMM use.")
      .def(
          "__init__",
          [](KeyCache* self, int64_t pages, int64_t page_size, int64_t dim, std::string_view dtype, int64_t stride) {
            new (self) KeyCache(pages, page_size, dim, parse_key_dtype(dtype), stride);
          },
          "num_pages"_a, "page_size"_a = 64, "dim"_a = 128, "dtype"_a = "fp8", nb::kw_only(), "page_stride"_a = 0)
      .def_static("from_keys", cache_from_keys, "keys"_a, "dtype"_a = "fp8", "page_size"_a = 64,
                  "Stores keys [n, dim] at positions 0 .. n-1.")
      .def("store", store, "slots"_a, "keys"_a,
           "Quantises keys [n, dim] into slots (page * page_size + row). Negative slots are skipped.")
      .def_prop_ro("data", page_bytes, nb::rv_policy::reference_internal, "The pages, as a writable uint8 view.")
      .def_prop_ro("num_pages", [](const KeyCache& cache) { return cache.view().pages.count; })
      .def_prop_ro("page_size", [](const KeyCache& cache) { return cache.view().pages.page_size; })
      .def_prop_ro("dim", [](const KeyCache& cache) { return cache.view().dim; })
      .def_prop_ro("dtype", [](const KeyCache& cache) { return name_of(cache.view().dtype); });

  module.def("quantize", quantize_rows, "x"_a, "dtype"_a,
             "Quantises x [rows, dim] to (values as uint8, scales as stored), with no rotation.");
  module.def("top_k", top_k_rows, "scores"_a, "k"_a, "lengths"_a = nb::none(), nb::kw_only(), "threads"_a = nb::none(),
             "isa"_a = nb::none(), "return_nan_count"_a = false,
             "The k best of each row of scores [rows, n], as int32 [rows, k]: ascending, then -1.\n"
             "Ties go to the lowest position. NaNs are never selected; their count is warned about or returned.");
  module.def("select", select_rows, "q"_a, "weights"_a.none(), "cache"_a, "lengths"_a, "k"_a, nb::kw_only(),
             "page_table"_a = nb::none(), "requests"_a = nb::none(), "keep_first"_a = 0, "keep_last"_a = 0,
             "block_size"_a = nb::none(), "threads"_a = nb::none(), "isa"_a = nb::none(), "return_nan_count"_a = false,
             "top_k of sum_h weights[r, h] * relu(q[r, h] . key[s]) over s < lengths[r], with no score matrix.\n"
             "q is [rows, heads, dim] and is quantised like the keys. page_table is [pages], [rows, pages], or\n"
             "[requests, pages] with `requests` naming each row's.");
}

}  // namespace fulmen::python
