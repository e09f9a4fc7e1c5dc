#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "fulmen/context.h"

namespace fulmen::python {

namespace nb = nanobind;

/// The calling thread's context, kept so that its threads and scratch serve the next call too.
Context& thread_context(std::optional<std::int64_t> threads, const std::optional<std::string>& isa);

template <class Action>
auto without_gil(const Action& action) {
  const nb::gil_scoped_release unlocked;
  return action();
}

void bind_indexer(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_engine(nb::module_& module);

}  // namespace fulmen::python
