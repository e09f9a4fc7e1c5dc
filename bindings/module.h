#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <optional>
#include <string>

#include "fulmen/context.h"
#include "fulmen/function_ref.h"
#include "fulmen/request.h"

namespace fulmen::python {

namespace nb = nanobind;

template <class... Items>
nb::dict dict_of(Items&&... items) {
  return nb::borrow<nb::dict>(nb::handle(&PyDict_Type)(std::forward<Items>(items)...));
}

// These only tell _core.pyi what an object holds.
template <class T>
using Typed = nb::typed<nb::object, T>;
template <class... Items>
using Tuple = nb::typed<nb::tuple, Items...>;
template <class Item>
using List = nb::typed<nb::list, Item>;
using Fields = nb::typed<nb::dict, nb::str, nb::any>;

/// The calling thread's context, kept so that its threads and scratch serve the next call too.
Context& thread_context(std::optional<std::int64_t> threads, const std::optional<std::string>& isa);

/// Unlike nanobind's, it lets the interpreter exit while a daemon thread computes.
class ReleasedGil {
 public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();
};

/// Runs Python code from C++ that may be under a ReleasedGil. It too lets the interpreter exit meanwhile.
void with_gil(FunctionRef<void()> action);

template <class Action>
auto without_gil(const Action& action) {
  const ReleasedGil unlocked;
  return action();
}

/// Runs a long pass without the GIL, and gives it a poll that lets Ctrl-C end it.
template <class Action>
auto interruptibly(const Action& action) {
  using Clock = std::chrono::steady_clock;
  const ReleasedGil unlocked;
  Clock::time_point checked = Clock::now();
  return action([&] {
    if (Clock::now() - checked < std::chrono::milliseconds(50)) return;
    with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
    checked = Clock::now();
  });
}

/// Invalid if nothing has imported it. Far cheaper than an import.
inline nb::module_ loaded_module(const char* name) {
  return nb::borrow<nb::module_>(PyDict_GetItemString(PyImport_GetModuleDict(), name));
}

Request read_request(const Fields& options, const Fields& sampling);

void bind_bench(nb::module_& module);
void bind_caches(nb::module_& module);
void bind_select(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_check(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_settings(nb::module_& module);
void bind_output(nb::module_& module);
void bind_trace(nb::module_& module);
void bind_engine(nb::module_& module);

}  // namespace fulmen::python
