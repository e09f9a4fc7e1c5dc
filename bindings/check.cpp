#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "check/case_file.h"
#include "check/function_check.h"
#include "check/kernel_check.h"

namespace fulmen::python {
namespace {

using namespace nb::literals;
using check::Case;

template <class T>
nb::object array_of(const std::vector<T>& values, std::initializer_list<int64_t> shape) {
  const Result result(std::is_same_v<T, float> ? "float32" : "int32", shape);
  std::copy(values.begin(), values.end(), result.data<T>());
  return result.array;
}

/// A view that keeps the pool's stride, and the pool alive.
nb::object pool_array(const KeyCache& cache) {
  const Pages& pages = cache.view().pages;
  const int64_t key = key_bytes(cache.view().dtype, check::kDim).total();
  const auto size = [](int64_t value) { return static_cast<std::size_t>(value); };
  return nb::cast(nb::ndarray<nb::numpy, uint8_t>(pages.data, {size(pages.count), size(pages.page_size), size(key)},
                                                  owner_of(cache), {pages.stride, key, 1}));
}

/// In the order of the function's parameters. Every call gets its own copies, which it may overwrite.
Typed<Fields> arguments_of(const Case& input) {
  const int64_t rows = input.rows();
  const nb::object lengths = array_of(input.lengths, {rows});
  if (!input.indexer) {
    return dict_of("scores"_a = array_of(input.scores, {rows, input.columns}), "k"_a = input.k, "lengths"_a = lengths);
  }
  const check::Indexer& indexer = *input.indexer;
  const nb::object tables = array_of(indexer.page_table, {indexer.requests, indexer.table_width()});
  return dict_of("q"_a = array_of(indexer.queries, {rows, indexer.heads, check::kDim}),
                 "weights"_a = array_of(indexer.weights, {rows, indexer.heads}),
                 "cache"_a = pool_array(fill_pool(input)), "lengths"_a = lengths, "k"_a = input.k,
                 "page_table"_a = tables[array_of(indexer.row_request, {rows})]);
}

/// `call` takes a dict of arguments, and turns whatever the user's function raises into a fulmen.Error.
check::Function adapt(nb::handle call) {
  return [call](const Case& input) {
    try {
      const Input<int32_t> result("the result", call(arguments_of(input)), {{"rows", input.rows()}, {"k", input.k}});
      return check::Ints(result.values().begin(), result.values().end());
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      fail(nb::str(error.value()).c_str());
    }
  };
}

nb::object case_dict(const check::CaseResult& result) {
  nb::list rows;
  for (const check::RowResult& row : result.rows) {
    rows.append(nb::make_tuple(row.verdict, name_of(row.judgement.finding), row.judgement.reason));
  }
  return dict_of("name"_a = result.input.name, "k"_a = result.input.k, "columns"_a = result.input.columns,
                 "rows"_a = rows);
}

nb::object failure_dict(const check::CaseResult& failure) {
  const auto row = std::find_if(failure.rows.begin(), failure.rows.end(), [](const auto& one) { return one.wrong(); });
  const std::string file = case_file_bytes(failure.input);
  return dict_of("case"_a = failure.input.name, "row"_a = row - failure.rows.begin(),
                 "finding"_a = name_of(row->judgement.finding), "reason"_a = row->judgement.reason,
                 "expected"_a = row->expected, "returned"_a = row->returned,
                 "arguments"_a = arguments_of(failure.input), "file"_a = nb::bytes(file.data(), file.size()));
}

Case read_case(const nb::bytes& path) { return check::read_case_file(std::string(path.c_str(), path.size())); }

/// The saved case, which must suit the function.
Case case_for(const nb::bytes& path, std::optional<KeyDtype> dtype) {
  Case input = read_case(path);
  const auto describe = [](std::optional<KeyDtype> keys) {
    return keys ? concat("a select function with dtype ", name_of(*keys)) : "a top-k function";
  };
  const std::optional<KeyDtype> saved = input.indexer ? std::optional(input.indexer->dtype) : std::nullopt;
  if (saved != dtype) fail(path.c_str(), " is an input for ", describe(saved), ", not for ", describe(dtype));
  return input;
}

Tuple<List<Fields>, std::optional<Fields>> check_function(nb::handle call, const std::optional<std::string>& dtype_name,
                                                          const std::string& precision, std::string_view nan,
                                                          bool exact, bool takes_lengths, std::optional<int64_t> k,
                                                          std::optional<int64_t> heads,
                                                          std::optional<int64_t> page_size, int64_t runs, int64_t seed,
                                                          const std::vector<std::string>& skip,
                                                          const std::optional<nb::bytes>& rerun) {
  const auto fixed = [](std::string_view name, std::optional<int64_t> size, int64_t most) {
    return size ? check_range(name, *size, 1, most) : 0;
  };
  const check::Options options = {
      .allowance = {check::parse_precision(precision), check::parse_nan_rank(nan)},
      .fixed = {fixed("k", k, dtype_name ? check::kMaxSelectK : check::kMaxK),
                fixed("heads", heads, check::kMaxCaseHeads), fixed("page_size", page_size, check::kMaxPageSize)},
      .exact_only = exact,
      .takes_lengths = takes_lengths,
      .runs = runs,
      .seed = static_cast<uint64_t>(seed),
      .skip = skip};
  const std::optional<KeyDtype> dtype = dtype_name ? std::optional(parse_key_dtype(*dtype_name)) : std::nullopt;
  const check::Report report = rerun ? check::rerun_case(adapt(call), case_for(*rerun, dtype), options)
                                     : check::check_function(adapt(call), dtype, options);
  nb::list cases;
  for (const check::CaseResult& result : report.cases) cases.append(case_dict(result));
  return nb::make_tuple(cases, report.smallest_failure ? failure_dict(*report.smallest_failure) : nb::none());
}

using KernelRows = List<Tuple<nb::str, nb::str, nb::str, nb::str, int, nb::str>>;

KernelRows rows_of(const std::vector<check::KernelResult>& results) {
  nb::list rows;
  for (const check::KernelResult& result : results) {
    rows.append(
        nb::make_tuple(result.kernel, result.dtype, result.path, result.status, result.trials, result.mismatch));
  }
  return rows;
}

KernelRows check_kernels(int64_t seed) {
  return rows_of(interruptibly([&](const auto& poll) { return check::check_kernels(kernel_table(), seed, poll); }));
}

}  // namespace

void bind_check(nb::module_& module) {
  module.def("check_kernels", check_kernels, "seed"_a);
  module.def("check_devices", [] { return rows_of(without_gil([] { return check::check_devices(device_table()); })); });
  module.def("check_function", check_function, "call"_a, "dtype"_a.none(), "precision"_a, "nan"_a, "exact"_a,
             "takes_lengths"_a, "k"_a.none(), "heads"_a.none(), "page_size"_a.none(), "runs"_a, "seed"_a, "skip"_a,
             "rerun"_a.none());
  module.def("load_check_case", [](const nb::bytes& path) { return arguments_of(read_case(path)); });
}

}  // namespace fulmen::python
