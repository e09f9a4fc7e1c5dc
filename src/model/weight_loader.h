#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "family/description.h"

namespace fulmen {

/// How a family's releases store a tensor, and how parallel ranks divide it. A plan needs that without the tensor.
struct Storage {
  enum class Kind : uint8_t { usual, unquantised, float32 };

  Split split = Split::none;
  Kind kind = Kind::usual;  ///< usually a matrix is quantised if any is, and a vector is not
};

inline constexpr Storage kUnquantised = {Split::none, Storage::Kind::unquantised};
inline constexpr Storage kFloat32 = {Split::none, Storage::Kind::float32};

struct Linear {
  Matrix matrix;
  const float* bias = nullptr;

  Projection operator()(const Tensor& input, const Tensor& output, float factor = 1) const {
    return {&matrix, input, output, bias, factor};
  }
};

/// Gate, up and down, of one MLP or of a layer's routed experts.
struct MlpWeights {
  Linear gate;
  Linear up;
  Linear down;
};

/// Where weights go.
struct WeightPlaces {
  Backend& backend;
  Executor& threads;
  Arena memory;  ///< unused if the back end shares the host's
  bool bf16_activations = false;
  bool experts_on_host = false;
  std::optional<WeightType> quantization = {};  ///< of the matrices that have more bits
  bool measures = false;                        ///< whether sizes alone are wanted, so that nothing is rearranged
  std::function<void(int64_t weights)> on_quantised = {};  ///< after each matrix, with the count so far
};

/// The two largest matrices, which a draft layer shares with its model.
struct Tables {
  std::optional<Matrix> embedding;
  std::optional<Matrix> head;
};

/// Gives a model's constructors their tensors, on the device, and adds up what they take. Without a checkpoint it gives
/// shapes alone, so that those constructors are the only list of a family's tensors. It must outlive the model.
class WeightLoader {
 public:
  /// `lent` are placed already, and are not counted.
  WeightLoader(const ModelDescription& model, Checkpoint* checkpoint, WeightPlaces places, Tables lent = {})
      : model_(model),
        checkpoint_(checkpoint),
        places_(std::move(places)),
        sizes_(model.storage),
        tables_(std::move(lent)) {}

  [[nodiscard]] const ModelDescription& model() const { return model_; }
  [[nodiscard]] bool experts_on_host() const { return places_.experts_on_host; }
  /// Of the weights that stay on the host, and are not in a mapped file.
  [[nodiscard]] int64_t copied_bytes() const { return copied_; }
  [[nodiscard]] int64_t quantised_weights() const { return quantised_; }
  /// As they are stored, or else as the config describes them.
  [[nodiscard]] const WeightSizes& sizes() const { return sizes_; }
  [[nodiscard]] int64_t placed_bytes() const { return places_.memory.used(); }
  [[nodiscard]] bool has(const std::string& name) const { return checkpoint_ != nullptr && checkpoint_->has(name); }

  /// `module`.weight, not yet placed.
  Matrix read(const std::string& module, int64_t outputs, int64_t inputs, Storage storage = {});
  Linear place(Matrix matrix);
  Linear linear(const std::string& module, int64_t outputs, int64_t inputs, Storage storage = {},
                bool has_bias = false);
  /// The tensor of exactly this name, which has a matrix for each head.
  Linear heads(const std::string& name, int64_t count, int64_t outputs, int64_t inputs);
  /// The float32 tensor of exactly this name, which is never rounded.
  Linear exact_linear(const std::string& name, int64_t outputs, int64_t inputs);
  /// A matrix that does not come from the checkpoint, with its bias.
  Linear given(const WeightMatrix& matrix, std::vector<float> bias);
  /// From three matrices, or with the first two fused as gate_up_proj.
  MlpWeights mlp(const std::string& module, int64_t width, const MlpNames& names, bool has_bias);
  /// Each under its number, or stacked as transformers holds them.
  MlpWeights routed_experts(const std::string& module);
  // A stored table always counts: tie_word_embeddings only lets each stand in for the other.
  Matrix embedding();
  Linear head();
  [[nodiscard]] const Tables& tables() const { return tables_; }

  /// `offset` is added to each value.
  const float* vector(const std::string& name, int64_t size, Storage storage = {}, float offset = 0);
  const float* zeros(int64_t size);
  /// `module`.bias; null if no layer has one.
  const float* bias(const std::string& module, int64_t size, Split split);
  Tensor float_table(const std::string& name, int64_t rows, int64_t columns);
  /// [vocabulary, per_token]
  const int32_t* expert_table(const std::string& name);
  /// The config's, over the divisors that llama.cpp stores in place of Llama 3's scaling.
  const float* rope_frequencies(std::vector<float> values);

 private:
  [[nodiscard]] WeightMatrix described(std::string_view module, Storage storage, int64_t rows, int64_t columns) const;
  [[nodiscard]] WeightMatrix stored(const std::string& module, Storage storage, int64_t rows, int64_t columns) const;
  /// Quantises it if that is asked for, and counts it `copies` times.
  WeightMatrix take(WeightMatrix matrix, const std::string& module, Storage storage, int64_t copies = 1);
  [[nodiscard]] bool has_matrix(const std::string& module) const {
    return checkpoint_ != nullptr && checkpoint_->has_matrix(module);
  }
  [[nodiscard]] Executor* rearranging_threads() const { return places_.measures ? nullptr : &places_.threads; }
  /// Adds gates to banks[0] and ups to banks[1], from a module or a stack that holds them in turn.
  void take_halves(const std::string& module, const std::vector<int64_t>& stack, Split split, std::span<Matrix> banks);
  void count(Storage storage, int64_t elements);
  Matrix table(const std::string& module);
  template <class T>
  const T* keep(std::deque<std::vector<T>>& kept, std::vector<T> values, int64_t count);

  const ModelDescription& model_;
  Checkpoint* checkpoint_;
  WeightPlaces places_;
  WeightSizes sizes_;
  Tables tables_;
  int64_t quantised_ = 0;
  int64_t copied_ = 0;
  std::optional<std::pair<std::string, Matrix>> table_;  ///< the first of the two, and its module
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<int32_t>> integers_;
};

}  // namespace fulmen
