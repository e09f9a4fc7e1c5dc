#pragma once

#include "base/sizes.h"
#include "fulmen/settings.h"

namespace fulmen {

enum class DraftMethod : uint8_t { none, ngram, mtp, draft_model };

/// A SpeculativeConfig, checked and with its defaults.
struct Speculation {
  Speculation() = default;
  explicit Speculation(const SpeculativeConfig& config);

  [[nodiscard]] bool runs_a_model() const { return method == DraftMethod::mtp || method == DraftMethod::draft_model; }
  /// `given`, with every default filled in.
  [[nodiscard]] SpeculativeConfig spelled_out(SpeculativeConfig given) const;

  DraftMethod method = DraftMethod::none;
  int64_t tokens = 0;  ///< the most in a draft
  int64_t least_match = 2;
  int64_t most_match = 32;
  bool adaptive = true;
};

/// Whether it asks for the model's own draft layers. Unlike Speculation, this takes any of another engine's methods.
bool asks_for_draft_layers(const SpeculativeConfig& config);
bool asks_for_speculation(const SpeculativeConfig& config);

}  // namespace fulmen
