#pragma once

#include "engine/hardware.h"
#include "fulmen/engine.h"

namespace fulmen {

/// What loading some layers comes to.
struct DryRun {
  /// It also marks the tensors that they read, and finds any fault in those before minutes are spent on copying them.
  DryRun(const Resolved& run, Checkpoint& checkpoint, LayerRange layers, const Tables& lent = {});

  int64_t placed_bytes;
  int64_t quantised_weights;
};

/// A stage's layers on its device, with all that they point into.
class Weights {
 public:
  Weights(const Resolved& run, LayerRange layers, Hardware& hardware, std::shared_ptr<Checkpoint> checkpoint,
          const DryRun& dry_run, const Tables& lent = {}, const LoadProgress& on_quantise = {});
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  ~Weights() { hardware_.drain(); }

  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  [[nodiscard]] const Tables& tables() const { return loader_.tables(); }
  [[nodiscard]] int64_t placed_bytes() const { return memory_.size; }

 private:
  Hardware& hardware_;
  std::shared_ptr<Checkpoint> checkpoint_;
  Memory memory_;  ///< on a GPU
  WeightLoader loader_;
  std::unique_ptr<Model> model_;
};

}  // namespace fulmen
