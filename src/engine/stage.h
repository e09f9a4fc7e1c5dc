#pragma once

#include "engine/choice_recorder.h"
#include "engine/recordings.h"
#include "engine/setup.h"
#include "engine/weights.h"

namespace fulmen {

/// This process's layers, with their caches and the memory that a pass works in. Without a pipeline, all layers.
class Stage {
 public:
  /// Gets the pass once it has run. Its arrays last for the call.
  using Result = FunctionRef<void(const Pass& pass)>;
  /// Gets whole rows, in the host's memory.
  using LogitSink = FunctionRef<void(std::span<float> logits)>;

  /// `run` is the setup's own or its draft's, and must outlive it. It cannot run before it has weights.
  Stage(const Setup& setup, const Resolved& run, LayerRange layers, Context context, LogSink log);
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage() { hardware_.drain(); }

  /// No pass may be under way.
  void use(std::unique_ptr<Weights> weights);
  [[nodiscard]] const Weights& weights() const { return *weights_; }
  [[nodiscard]] const Model& model() const { return weights_->model(); }
  [[nodiscard]] const Resolved& resolved() const { return run_; }
  [[nodiscard]] Hardware& hardware() { return hardware_; }
  [[nodiscard]] const Runtime& runtime() const { return runtime_; }
  [[nodiscard]] const PagedCache& cache() const { return cache_; }
  [[nodiscard]] LayerRange layers() const { return layers_; }
  [[nodiscard]] bool is_last() const { return layers_.end == std::ssize(run_.model.layers); }
  [[nodiscard]] std::vector<Allocation> allocations() const;
  /// The most of its activations' memory that a step has used.
  [[nodiscard]] int64_t peak_activation_bytes() const { return workspace_.peak(); }
  [[nodiscard]] int64_t replayed_steps() const { return replayed_steps_; }
  /// Any thread may call it. Weights that can be replaced lie in no file.
  void check_weights() const {
    if (!run_.updates_weights) weights_->checkpoint().check_unchanged();
  }

  /// Only the latest is valid. The work and the poll must outlive it.
  ChoiceRecorder recorder(const ScheduledBatch& work, const std::function<void()>& poll);
  void copy_slot(SlotCopy copy) const { cache_.copy_slot(copy.from, copy.to); }
  void run(ScheduledBatch& work, ChoiceRecorder& recorder, Handover handover, Result then);

  /// On any stage but the last.
  [[nodiscard]] Handover handover(const ScheduledBatch& work, const Pass& pass) const {
    return pass.handover(work.batch.rows(), run_.model.shared_selection_width(layers_.end));
  }
  /// On the last stage: each row's input for a draft layer, as a temporary in the host's memory. Empty without one.
  [[nodiscard]] std::span<const float> states(const ScheduledBatch& work, const Pass& pass) const;
  /// On the last stage: the logits of the batch's logit_rows, in logit_groups(work) calls.
  void predict(const ScheduledBatch& work, const Pass& pass, LogitSink take);
  /// Each has up to kLogitRows rows. There is always one, if only an empty one.
  static int64_t logit_groups(const ScheduledBatch& work) {
    return std::max<int64_t>(ceil_div(std::ssize(work.batch.logit_rows), kLogitRows), 1);
  }

 private:
  [[nodiscard]] StepShape padded(const StepShape& shape) const;
  void replay(Pass& pass, ChoiceRecorder& recorder, int64_t chunk_rows, const void* signature);

  const Resolved& run_;
  LayerRange layers_;
  Hardware hardware_;
  Backend& backend_;
  std::unique_ptr<Weights> weights_;
  PagedCache cache_;
  Workspace workspace_;
  Workspace host_workspace_;
  Workspace pinned_;
  Workspace index_queries_;
  Staging staging_;
  Runtime runtime_;
  Recordings recordings_;
  bool records_;
  LogSink log_;
  int64_t replayed_steps_ = 0;
};

}  // namespace fulmen
