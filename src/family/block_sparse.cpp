#include "family/block_sparse.h"

namespace fulmen {
namespace {

constexpr std::string_view kDefaults = R"({"vocab_size": 200064, "hidden_size": 6144, "num_hidden_layers": 60,
    "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 524288,
    "rope_theta": 5e6, "dense_intermediate_size": 12288, "intermediate_size": 3072, "shared_intermediate_size": 3072,
    "num_local_experts": 128, "num_experts_per_tok": 4, "routed_scaling_factor": 2, "swiglu_alpha": 1.702,
    "swiglu_limit": 7, "index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16,
    "index_local_blocks": 1})";

constexpr auto kRenamings = std::to_array<Renaming>({
    {".indexer.", ".index_"},
    {".mlp.gate.", ".block_sparse_moe.gate."},
    {".mlp.experts.", ".block_sparse_moe.experts."},
    {".mlp.shared_experts.", ".block_sparse_moe.shared_experts."},
    {".gate.e_score_correction_bias", ".e_score_correction_bias"},
});

bool read_flag(const Json& entry) {
  return entry.as_text() == "true" || (entry.as_text() != "false" && entry.integer(0, 1) == 1);
}

ExpertSpec read_experts(const Config& config) {
  require_flag(config["use_routing_bias"], true);
  require_text(config["scoring_func"], "sigmoid");
  ExpertSpec experts;
  experts.count = config["num_experts"].or_else(config["num_local_experts"]).integer(1, 65536);
  experts.per_token = config["num_experts_per_tok"].integer(1, experts.count);
  experts.width = config["intermediate_size"].integer(1, kMaxWidth);
  experts.shared_width = config["shared_intermediate_size"].integer(0, kMaxWidth);
  experts.scaling = static_cast<float>(config["routed_scaling_factor"].number(0, 1e6));
  experts.float_router = true;
  return experts;
}

}  // namespace

MiniMaxM3Description::MiniMaxM3Description(const Json& root, const IndexerOverrides& overrides)
    : MiniMaxM3Description(root, Config(root["text_config"].or_else(root), kDefaults), overrides) {}

MiniMaxM3Description::MiniMaxM3Description(const Json& root, const Config& config, const IndexerOverrides& overrides)
    : ModelDescription(root, config) {
  require_flag(config["attention_output_gate"], false);
  for (const char* key : {"use_gemma_norm", "use_qk_norm"}) require_flag(config[key], true);
  require_text(config["qk_norm_type"], "per_head");
  // transformers saves the published "swigluoai" as "silu", and means the same by it.
  if (config["hidden_act"].text_or("silu") != "silu") require_text(config["hidden_act"], "swigluoai");
  refuse_unknown_keys(config.given(), {"sparse_attention_config", "index_n_heads", "index_head_dim", "index_block_size",
                                       "index_topk_blocks", "index_local_blocks"});
  norm_offset = storage.is_gguf ? 0 : 1;  // llama.cpp has added it
  activation = {static_cast<float>(config["swiglu_alpha"].number(1e-3, 1e3)),
                static_cast<float>(config["swiglu_limit"].number(1e-3, 1e30)), 1};
  const std::string prefix = root["text_config"].present() ? "language_model." : "";
  names = {.prefix = prefix,
           .embedding = prefix + names.embedding,
           .head = prefix + names.head,
           .experts = "block_sparse_moe",
           .router_bias = "e_score_correction_bias",
           .routed = kNumberedMatrices,
           .renamings = kRenamings,
           .skipped = {"mtp.", "vision_tower.", "multi_modal_projector.", "patch_merge_mlp."},
           .draft = prefix + "model.mtp.layers.0",
           .draft_block = ".transformer_layer",
           .draft_norm = ".final_layernorm"};
  drafts_from_residual = true;
  kv = KvLayout::grouped(config["num_key_value_heads"].integer(1, heads), config["head_dim"].integer(2, kMaxDim));
  if (heads % kv.kv_heads != 0) config["num_key_value_heads"].refuse("it must divide num_attention_heads");
  rope = read_partial_rope(config, kv.key_dim);
  read_layers(config);
  if (expert_layers() < std::ssize(layers)) mlp_width = config["dense_intermediate_size"].integer(1, kMaxWidth);
  if (expert_layers() > 0) experts = read_experts(config);
  if (selecting_layers() > 0) read_indexer(config, overrides);
  draft = {.indexer = selecting_layers() > 0 ? IndexerRole::owner : IndexerRole::none,
           .has_experts = expert_layers() > 0};
  draft_layers = config["num_nextn_predict_layers"].or_else(config["num_mtp_modules"]).integer_or(0, 0, kMaxLayers);
}

/// From the types that transformers saves, or else the published flags.
void MiniMaxM3Description::read_layers(const Config& config) {
  const auto for_each_layer = [&](const Json& list, const auto& action) {
    const std::vector<Json> entries = per_layer(list, layers.size());
    for (std::size_t i = 0; i < layers.size(); ++i) action(layers[i], entries[i]);
  };
  const Json sparse = config["sparse_attention_config"];
  if (const Json types = config["layer_types"]; types.present()) {
    for_each_layer(types, [](LayerSpec& layer, const Json& entry) {
      const std::string type = read_layer_type(entry);
      if (type == "indexed_attention") {
        layer.indexer = IndexerRole::owner;
      } else if (type != "full_attention") {
        entry.refuse("it must be full_attention or indexed_attention");
      }
    });
  } else if (const Json flags = sparse["sparse_attention_freq"]; flags.present()) {
    for_each_layer(flags, [](LayerSpec& layer, const Json& entry) {
      if (read_flag(entry)) layer.indexer = IndexerRole::owner;
    });
  }
  if (const Json no_values = sparse["sparse_disable_index_value"]; no_values.present()) {
    for_each_layer(no_values, [](const LayerSpec& layer, const Json& entry) {
      if (layer.indexer == IndexerRole::owner && !read_flag(entry))
        entry.refuse("fulmen's indexer has no values of its own");
    });
  }
  if (const Json types = config["mlp_layer_types"]; types.present()) {
    for_each_layer(
        types, [](LayerSpec& layer, const Json& entry) { layer.has_experts = read_choice(entry, "dense", "sparse"); });
  } else if (const Json flags = config["moe_layer_freq"]; flags.present()) {
    for_each_layer(flags, [](LayerSpec& layer, const Json& entry) { layer.has_experts = read_flag(entry); });
  } else {
    for (LayerSpec& layer : layers) layer.has_experts = true;
  }
}

void MiniMaxM3Description::read_indexer(const Config& config, const IndexerOverrides& overrides) {
  const Json sparse = config["sparse_attention_config"];
  require_flag(sparse["use_sparse_attention"], true);
  require_text(sparse["sparse_score_type"], "max");
  if (sparse["sparse_init_block"].integer_or(0, 0, kMaxTopK) != 0) {
    sparse["sparse_init_block"].refuse("fulmen implements only 0");
  }
  refuse_unknown_keys(sparse,
                      {"sparse_attention_freq", "sparse_block_size", "sparse_disable_index_value", "sparse_index_dim",
                       "sparse_local_block", "sparse_num_index_heads", "sparse_score_type", "sparse_topk_blocks"});
  indexer.heads = sparse["sparse_num_index_heads"].or_else(config["index_n_heads"]).integer(kv.kv_heads, kv.kv_heads);
  indexer.dim =
      sparse["sparse_index_dim"].or_else(config["index_head_dim"]).integer(2 * std::ssize(rope.frequencies), kMaxDim);
  indexer.topk = sparse["sparse_topk_blocks"].or_else(config["index_topk_blocks"]).integer(1, kMaxTopK);
  indexer.block_size = sparse["sparse_block_size"].or_else(config["index_block_size"]).integer(1, kMaxWidth);
  indexer.keep_last = sparse["sparse_local_block"].or_else(config["index_local_blocks"]).integer(0, kMaxTopK);
  indexer.default_dtype = KeyDtype::bf16;
  indexer.fp8_dtype = KeyDtype::fp8_unscaled;
  override_indexer(overrides);
}

}  // namespace fulmen
