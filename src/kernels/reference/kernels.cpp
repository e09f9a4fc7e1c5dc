// Attention and matrix products as their formulas, summed in float64.

#include <algorithm>
#include <cmath>
#include <vector>

#include "formats/kv_row.h"
#include "kernels/paths.h"

namespace fulmen::reference {
namespace {

void attend(AttentionState& state, const KvBlock& block, const KvBlock& /*next*/) {
  for (int64_t query = 0; query < state.count; ++query) {
    const int visible = state.visible[query];
    std::array<double, kAttentionKeys> weights{};
    float peak = state.peak[query];
    for (int key = 0; key < visible; ++key) {
      for (int d = 0; d < state.key_dim; ++d) {
        weights[key] += double{state.queries[query * state.key_dim + d]} *
                        kv_row_value(block.format, block.keys[key], block.scales[key], d);
      }
      peak = std::max(peak, static_cast<float>(weights[key]));
    }
    const double correction = std::exp(double{state.peak[query]} - peak);
    double mass = state.mass[query] * correction;
    for (int key = 0; key < visible; ++key) {
      weights[key] = std::exp(weights[key] - peak);
      mass += weights[key];
    }
    float* sums = state.sums + query * state.value_stride;
    for (int d = 0; d < state.value_dim; ++d) {
      double sum = sums[d] * correction;
      for (int key = 0; key < visible; ++key) {
        sum += weights[key] * kv_row_value(block.format, block.values[key], block.scales[key], d);
      }
      sums[d] = static_cast<float>(sum);
    }
    state.peak[query] = peak;
    state.mass[query] = static_cast<float>(mass);
  }
}

template <bool Transposed>
void multiply(const MatmulTask& task) {
  const WeightMatrix& matrix = *task.weights;
  std::vector<float> weights(matrix.columns);
  const int64_t outputs = Transposed ? matrix.columns : task.count;
  std::vector<double> sums(task.rows * outputs);
  for (int64_t i = 0; i < task.count; ++i) {
    matrix.read(task.first + i, 0, matrix.columns, weights.data());
    for (int64_t row = 0; row < task.rows; ++row) {
      const float* input = task.input + row * task.input_stride;
      for (int64_t c = 0; c < matrix.columns; ++c) {
        sums[row * outputs + (Transposed ? c : i)] += double{weights[c]} * input[Transposed ? i : c];
      }
    }
  }
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    task.output[i / outputs * task.output_stride + i % outputs] = static_cast<float>(sums[i]);
  }
}

void swiglu(float* gate, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; ++i) gate[i] = static_cast<float>(gate[i] / (1 + std::exp(-double{gate[i]})) * up[i]);
}

}  // namespace

const KernelSet& kernel_set() {
  static constexpr ModelOps kModelOps = {{attend}, multiply<false>, multiply<true>, swiglu};
  static const KernelSet set = {"reference", nullptr, &kModelOps, portable::kernel_set().probes,
                                portable::kernel_set().read};
  return set;
}

}  // namespace fulmen::reference
