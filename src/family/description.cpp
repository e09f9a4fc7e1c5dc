#include "family/description.h"

#include <algorithm>

namespace fulmen {
namespace {

Fp8Blocks read_fp8_blocks(const Json& quantisation) {
  if (!quantisation.present()) return {};
  if (quantisation["quant_method"].text() != "fp8") {
    quantisation["quant_method"].refuse("fulmen loads bf16, fp16, fp32 and block-scaled fp8; use such a release");
  }
  require_text(quantisation["fmt"], "e4m3");
  const Json size = quantisation["weight_block_size"];
  const std::vector<Json> sides = size.list();
  if (sides.size() != 2 || sides[1].integer(1, kMaxWidth) % 16 != 0) {
    size.refuse("it must be [rows, columns], the columns a multiple of 16");
  }
  return {sides[0].integer(1, kMaxWidth), sides[1].integer(1, kMaxWidth)};
}

}  // namespace

ModelDescription::ModelDescription(const Json& config)
    : model_type(config["model_type"].text()),
      vocab_size(config["vocab_size"].integer(1, 16 * kMaxWidth)),
      hidden_size(config["hidden_size"].integer(1, kMaxWidth)),
      mlp_width(config["intermediate_size"].integer(1, kMaxWidth)),
      heads(config["num_attention_heads"].integer(1, kMaxDim)),
      max_context(config["max_position_embeddings"].integer(1, kMaxContext)),
      norm_eps(static_cast<float>(config["rms_norm_eps"].number_or(1e-6, 0, 1))),
      tied_head(config["tie_word_embeddings"].flag_or(false)),
      fp8_blocks(read_fp8_blocks(config["quantization_config"])),
      layers(config["num_hidden_layers"].integer(1, kMaxLayers)) {
  require_text(config["hidden_act"], "silu");
}

int64_t ModelDescription::longest_context() const {
  return std::max(max_context, static_cast<int64_t>(std::min<double>(rope.stretched_context, kMaxContext)));
}

int64_t ModelDescription::selecting_layers() const {
  return std::count_if(layers.begin(), layers.end(),
                       [](const LayerSpec& layer) { return layer.indexer != IndexerRole::none; });
}

int64_t ModelDescription::expert_layers() const {
  return std::count_if(layers.begin(), layers.end(), [](const LayerSpec& layer) { return layer.has_experts; });
}

void ModelDescription::override_indexer(const IndexerOverrides& overrides) {
  indexer.topk = check_range("index_topk", overrides.topk.value_or(indexer.topk), 1, kMaxTopK);
  indexer.keep_first = check_range("index_keep_first", overrides.keep_first.value_or(indexer.keep_first), 0, kMaxTopK);
  indexer.keep_last = check_range("index_window", overrides.keep_last.value_or(indexer.keep_last), 0, kMaxTopK);
  if (indexer.keep_first + indexer.keep_last > indexer.topk) {
    fail("index_keep_first (", indexer.keep_first, ") and index_window (", indexer.keep_last,
         ") count towards index_topk (", indexer.topk, ") and exceed it; lower one of them");
  }
  key_bytes(indexer.default_dtype, indexer.dim);
}

void require_text(const Json& key, const std::string& supported) {
  if (key.text_or(supported) != supported) key.refuse(concat("fulmen implements only \"", supported, "\""));
}

std::vector<Json> per_layer(const Json& key, std::size_t layers) {
  std::vector<Json> entries = key.list();
  if (entries.size() < layers) key.refuse(concat("it needs an entry for each of the ", layers, " layers"));
  entries.erase(entries.begin() + static_cast<int64_t>(layers), entries.end());
  return entries;
}

}  // namespace fulmen
