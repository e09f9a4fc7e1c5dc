#pragma once

#include <memory>
#include <optional>
#include <string>

#include "model/draft_input.h"
#include "model/model.h"
#include "model/norm.h"
#include "model/sublayer.h"

namespace fulmen {

/// The pre-norm stack: h += attention(norm(h)), then h += feed_forward(norm(h)).
class Decoder final : public Model {
 public:
  using AttentionLoader = FunctionRef<std::unique_ptr<Sublayer>(const std::string& module, int64_t layer)>;

  Decoder(WeightLoader& weights, LayerRange layers, AttentionLoader load_attention);

  void forward(const Pass& pass) const override;
  [[nodiscard]] Tensor states(const Pass& pass) const override {
    return hands_on_residual_ ? pass.residual : pass.hidden;
  }

 private:
  struct Residual {
    Norm norm;
    std::unique_ptr<Sublayer> body;
  };

  [[nodiscard]] const Linear& head() const override { return head_; }

  RopeFrequencies rope_;
  std::optional<Matrix> embedding_;  ///< with the model's first layer
  std::optional<DraftInput> draft_input_;
  bool hands_on_residual_ = false;
  std::vector<Residual> stack_;
  std::optional<Norm> final_norm_;  ///< with its last, as is the head
  Linear head_;
};

}  // namespace fulmen
