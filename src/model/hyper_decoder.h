#pragma once

#include <memory>
#include <optional>

#include "model/draft_input.h"
#include "model/model.h"
#include "model/norm.h"
#include "model/stream_mixer.h"
#include "model/sublayer.h"

namespace fulmen {

/// DeepSeek V4's stack, whose residual is several streams with a hyper-connection around each sublayer.
class HyperDecoder final : public Model {
 public:
  HyperDecoder(const DeepSeekV4Description& model, WeightLoader& weights, LayerRange layers);

  void forward(const Pass& pass) const override;
  [[nodiscard]] Tensor states(const Pass& pass) const override { return pass.residual; }

 private:
  struct Residual {
    StreamMixer mixer;
    Norm norm;
    std::unique_ptr<Sublayer> body;
    bool compresses;
  };

  [[nodiscard]] const Linear& head() const override { return head_; }

  RopeFrequencies plain_rope_;
  RopeFrequencies compressed_rope_;
  std::optional<Matrix> embedding_;  ///< with the model's first layer
  std::optional<DraftInput> draft_input_;
  std::vector<Residual> stack_;
  std::optional<StreamMixer> final_mixer_;  ///< with its last, as are the norm and the head
  Norm final_norm_;
  Linear head_;
};

}  // namespace fulmen
