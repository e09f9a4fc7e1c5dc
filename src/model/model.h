#pragma once

#include "model/linear.h"

namespace fulmen {

/// A forward pass through a range of layers. Each row's result is the same, bit for bit, in any batch.
/// It may branch on shapes, but never reads an array: only the back end does.
class Model {
 public:
  virtual ~Model() = default;

  /// Writes the batch to the caches. It takes pass.residual from the embedding, or as the earlier layers left it,
  /// through its own. After the model's last layer it fills pass.hidden.
  virtual void forward(const Pass& pass) const = 0;

  /// After the last layer: what a draft layer goes on from. It is as wide as the residual.
  [[nodiscard]] virtual Tensor states(const Pass& pass) const = 0;

  /// After the last layer: the logits of `count` of the batch's logit_rows, as a temporary in the host's memory.
  std::span<float> predict(const Pass& pass, int64_t first, int64_t count) const {
    const Tensor hidden = pass.workspace.tensor(count, pass.hidden.width);
    const Tensor logits = pass.workspace.tensor(count, head().matrix.outputs);
    pass.backend.run(CopyRows::gather(hidden, pass.hidden, pass.inputs.logit_rows + first));
    if (count > 0) project(pass, {head()(hidden, logits)});
    const std::span result(pass.download(logits).data, count * logits.width);
    pass.backend.wait();
    return result;
  }

 private:
  [[nodiscard]] virtual const Linear& head() const = 0;
};

}  // namespace fulmen
