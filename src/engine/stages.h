#pragma once

#include <optional>

#include "engine/stage.h"
#include "kernels/table.h"

namespace fulmen {

/// What one rank runs: its layers of the model and, on rank 0, a draft layer or a draft model. They share their page
/// and slot numbers.
class Stages {
 public:
  /// Weights that are ready for use, and have changed nothing so far.
  struct Loaded {
    std::unique_ptr<Weights> main;
    std::unique_ptr<Weights> draft_layer;
  };

  /// The setup must outlive it.
  Stages(const std::filesystem::path& folder, const Setup& setup, int rank, const std::shared_ptr<Executor>& threads,
         LogSink log = {}, const LoadProgress& on_quantise = {}, const KernelSet& kernels = choose_kernels(""));

  [[nodiscard]] Stage& main() { return main_; }
  [[nodiscard]] const Stage& main() const { return main_; }
  /// Null without one.
  [[nodiscard]] Stage* draft() { return draft_ ? &*draft_ : nullptr; }
  /// Those whose contents follow from the model's weights.
  [[nodiscard]] std::vector<const PagedCache*> caches() const;
  [[nodiscard]] std::vector<Allocation> allocations() const;
  void copy_slot(SlotCopy copy) const;
  void check_weights() const;

  /// All of the model's weights, from a checkpoint of the same architecture.
  [[nodiscard]] Loaded load(const std::filesystem::path& folder);
  /// Those in use, with these in the place of their namesakes.
  [[nodiscard]] Loaded load(std::span<const StoredTensor> tensors);
  void use(Loaded loaded);

 private:
  /// A checkpoint in which the stage's layers have found all that they read.
  struct Checked {
    Checked(std::shared_ptr<Checkpoint> opened, const Resolved& run, LayerRange layers)
        : checkpoint(std::move(opened)), dry_run(run, *checkpoint, layers) {}

    std::shared_ptr<Checkpoint> checkpoint;
    DryRun dry_run;
  };

  [[nodiscard]] bool has_draft_layer() const { return draft_ && draft_->resolved().model.is_draft; }
  /// A `base` has lent the checkpoint tensors that it may not need.
  Loaded load(const Checked& checked, const Shards* base, const LoadProgress& on_quantise);
  [[nodiscard]] DryRun try_draft_layer(Checkpoint& checkpoint) const;
  void load_draft_model();

  const Setup& setup_;
  LogSink log_;
  /// Only during construction. It comes first, as a config that contradicts its weights may ask for absurd memory.
  Checked opened_;
  Stage main_;
  std::optional<Stage> draft_;
};

}  // namespace fulmen
