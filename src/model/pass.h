#pragma once

#include "memory/paged_cache.h"
#include "model/step_inputs.h"
#include "model/workspace.h"

namespace fulmen {

struct Pass;

/// Sees each discrete choice, layer by layer, before it is used, and may queue operations that copy or replace it.
class PassObserver {
 public:
  virtual ~PassObserver() = default;
  virtual void selected(const Pass& /*pass*/) {}
  /// [rows, experts_per_token]
  virtual void routed(const Pass& /*pass*/, int32_t* /*experts*/) {}
  /// Before each long operation. Throwing abandons the pass.
  virtual void poll() {}
};

struct Precision {
  bool bf16_activations = false;
  bool hadamard = false;
  bool int8_inputs = false;  ///< whether a product with integer codes may round its input

  /// Of a product whose input has the activations' precision already, or else may be rounded in place.
  [[nodiscard]] InputPrecision of_input(bool is_rounded) const {
    if (bf16_activations) return is_rounded ? InputPrecision::bf16 : InputPrecision::make_bf16;
    return int8_inputs ? InputPrecision::int8 : InputPrecision::fp32;
  }
};

/// A back end, with memory for its temporaries.
struct Device {
  Backend& backend;
  Workspace& workspace;
};

/// What passes run on. It outlives them all.
struct Runtime {
  Device device;
  Device host;        ///< for experts that run there, beside a GPU
  Workspace& pinned;  ///< for what goes to and from a GPU
  Workspace& index_queries;
  int64_t select_scratch;
  const PagedCache& cache;
  Precision precision;
};

/// What the layers before a pipeline stage leave for it, in the host's memory.
struct Handover {
  std::span<const float> residual;
  std::span<const int32_t> selected;  ///< empty unless a later layer shares it
};

/// One forward pass: everything that a layer needs besides its weights. Its arrays lie where those of any other pass of
/// the same shape do, so one's recording serves the others. The caller's scopes free them.
struct Pass {
  Pass(const Runtime& runtime, const ModelDescription& model, const StepShape& shape, PassObserver& observer);

  [[nodiscard]] int64_t rows() const { return inputs.shape.rows; }
  [[nodiscard]] Tensor temporary(int64_t width) const { return workspace.tensor(rows(), width); }

  /// A temporary for the host's copy of an array, or the array itself if the host can read it.
  template <class T>
  [[nodiscard]] T* on_host(T* array, int64_t count) const {
    return backend.shares_host_memory() ? array : runtime.pinned.array<T>(count);
  }

  /// The same with its values, once the back end has been waited for.
  template <class T>
  [[nodiscard]] T* download(T* array, int64_t count) const {
    T* copy = on_host(array, count);
    backend.download(copy, array, count * static_cast<int64_t>(sizeof(T)));
    return copy;
  }

  /// Its rows have no gaps.
  [[nodiscard]] Tensor download(const Tensor& x) const {
    return {download(x.data, x.rows * x.width), x.rows, x.width, x.width};
  }

  /// Waits for the first rows of the residual, and of a selection of that width. They are temporaries.
  Handover handover(int64_t rows, int64_t selection_width) const;

  const Runtime& runtime;
  Backend& backend;
  Workspace& workspace;
  const PagedCache& cache;
  PassObserver& observer;
  Precision precision;
  StepInputs inputs;
  StepInputs host_inputs;                ///< to fill, and then upload
  std::vector<RowRange> indexer_chunks;  ///< rows outside them get their selection from the observer
  int64_t longest_context = kMaxIndex;   ///< a bound on its rows' lengths; a recording must serve any
  Tensor residual;                       ///< what each layer hands to the next
  Tensor hidden;                         ///< each sublayer's input, and after the last layer the head's
  int32_t* selected;                     ///< [rows, groups, index_topk], from the latest layer that owns an indexer
};

/// Frees the temporaries that were taken while it lived, on both sides.
class Temporaries {
 public:
  explicit Temporaries(const Runtime& runtime)
      : device_(runtime.device.workspace), host_(runtime.host.workspace), pinned_(runtime.pinned) {}
  explicit Temporaries(const Pass& pass) : Temporaries(pass.runtime) {}

 private:
  Workspace::Scope device_;
  Workspace::Scope host_;
  Workspace::Scope pinned_;
};

}  // namespace fulmen
