#pragma once

#include <filesystem>

#include "fulmen/engine.h"
#include "plan/resolved.h"

namespace fulmen {

/// A model's config and the user's settings, checked, resolved and planned before anything is allocated.
struct Setup {
  Setup(const std::filesystem::path& folder, const EngineSettings& asked, const std::string& model_name);

  /// Plans again, with no more blocks and slots than `most` has.
  void limit_caches(const Capacity& most);
  /// Says what was resolved, and gives the plan's warnings.
  void write_log(const LogSink& log, int rank) const;

  EngineSettings given;
  ConfiguredModel configured;
  Packing packing;
  Resolved run;
  MemoryPlan plan;
  Capacity capacity;
  EngineInfo info;
  EngineSettings settings;
  std::string trace_settings;  ///< those that a selection depends on, as the members of a JSON object
};

}  // namespace fulmen
