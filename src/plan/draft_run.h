#pragma once

#include "plan/resolved.h"

namespace fulmen {

/// The model that drafts, resolved to share the main model's device, pages and slots.
struct DraftRun {
  DraftRun(const Resolved& trunk, const EngineSettings& given);
  DraftRun(const DraftRun&) = delete;
  DraftRun& operator=(const DraftRun&) = delete;
  ~DraftRun() = default;

  [[nodiscard]] LayerRange layers() const { return {0, std::ssize(run.model.layers)}; }

  PlanSettings settings;
  ConfiguredModel configured;
  Resolved run;
  Tables lent;  ///< stand-ins for those that it takes from rank 0's stage
};

}  // namespace fulmen
