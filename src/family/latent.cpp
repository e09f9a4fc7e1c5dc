#include "family/latent.h"

#include <algorithm>

#include "base/names.h"

namespace fulmen {
namespace {

constexpr std::string_view kV32Defaults = R"({"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
    "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 163840, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64,
    "index_head_dim": 128, "index_topk": 2048, "indexer_rope_interleave": false, "first_k_dense_replace": 3,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
    "routed_scaling_factor": 2.5})";
constexpr std::string_view kGlmDefaults = R"({"vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288,
    "num_hidden_layers": 78, "num_attention_heads": 64, "max_position_embeddings": 202752, "q_lora_rank": 2048,
    "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "index_n_heads": 32,
    "index_head_dim": 128, "index_topk": 2048, "indexer_rope_interleave": true, "first_k_dense_replace": 3,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5})";

IndexerRole parse_role(const std::string& text, const Json& where) {
  const std::string role = lower_case(text);
  if (role == "full" || role == "f") return IndexerRole::owner;
  if (role == "shared" || role == "s") return IndexerRole::sharer;
  where.refuse("each layer must be full (F) or shared (S)");
}

void read_indexer_roles(const Config& config, std::vector<LayerSpec>& layers) {
  const Json given = config["indexer_types"].or_else(config["index_topk_pattern"]);
  if (given.is_list()) {
    const std::vector<Json> entries = per_layer(given, layers.size());
    for (std::size_t i = 0; i < layers.size(); ++i) layers[i].indexer = parse_role(entries[i].text(), entries[i]);
  } else if (given.present()) {
    const std::string pattern = given.text();
    if (pattern.size() < layers.size())
      given.refuse(concat("it needs a letter for each of the ", layers.size(), " layers"));
    for (std::size_t i = 0; i < layers.size(); ++i) layers[i].indexer = parse_role(pattern.substr(i, 1), given);
  } else {
    const int64_t offset = config["index_skip_topk_offset"].integer_or(2, 0, kMaxLayers);
    const int64_t period = std::max<int64_t>(config["index_topk_freq"].integer_or(1, 0, kMaxLayers), 1);
    for (int64_t i = 0; i < std::ssize(layers); ++i) {
      layers[i].indexer = std::max<int64_t>(i - offset + 1, 0) % period == 0 ? IndexerRole::owner : IndexerRole::sharer;
    }
  }
  if (layers[0].indexer != IndexerRole::owner) {
    given.or_else(config["index_skip_topk_offset"])
        .refuse("layer 0 must be full, as it has no earlier selection to share");
  }
}

void read_expert_layers(const Config& config, std::vector<LayerSpec>& layers) {
  if (const Json types = config["mlp_layer_types"]; types.present()) {
    const std::vector<Json> entries = per_layer(types, layers.size());
    for (std::size_t i = 0; i < layers.size(); ++i) layers[i].has_experts = read_choice(entries[i], "dense", "sparse");
    return;
  }
  const int64_t dense = config["first_k_dense_replace"].integer(0, kMaxLayers);
  for (int64_t i = dense; i < std::ssize(layers); ++i) layers[i].has_experts = true;
}

ExpertSpec read_experts(const Config& config) {
  require_text(config["scoring_func"], "sigmoid");
  require_text(config["topk_method"], "noaux_tc");
  ExpertSpec experts;
  experts.count =
      config["num_local_experts"].or_else(config["num_experts"]).or_else(config["n_routed_experts"]).integer(1, 65536);
  // The default number of groups holds where there are experts enough to form them.
  const int64_t groups = config["n_group"].integer(1, 65536);
  if (config.given()["n_group"].present() || (experts.count % groups == 0 && experts.count > groups)) {
    if (experts.count % groups != 0) config["n_group"].refuse("it must divide n_routed_experts");
    experts.groups = groups;
  }
  const Json chosen = config["topk_group"];
  experts.groups_per_token =
      std::min(experts.groups, chosen.integer(1, config.given()["topk_group"].present() ? groups : 65536));
  experts.per_token =
      config["num_experts_per_tok"].integer(1, experts.count / experts.groups * experts.groups_per_token);
  experts.width = config["moe_intermediate_size"].integer(1, kMaxWidth);
  experts.shared_width = experts.width * config["n_shared_experts"].integer_or(1, 0, 1024);
  experts.normalise = config["norm_topk_prob"].flag_or(true);
  experts.scaling = static_cast<float>(config["routed_scaling_factor"].number(0, 1e6));
  return experts;
}

}  // namespace

LatentDescription::LatentDescription(const Config& config, const IndexerOverrides& overrides)
    : ModelDescription(config.given(), config),
      query_rank(config["q_lora_rank"].integer(1, kMaxWidth)),
      kv_rank(config["kv_lora_rank"].integer(1, kMaxDim / 2)),
      nope_dim(config["qk_nope_head_dim"].integer(1, kMaxDim)),
      rope_dim(config["qk_rope_head_dim"].integer(2, kMaxDim / 2)),
      value_dim(config["v_head_dim"].integer(1, kMaxDim)),
      attention_bias(config["attention_bias"].flag_or(false)),
      index_pairing(config["indexer_rope_interleave"].flag_or(false) ? RopePairing::neighbours : RopePairing::halves) {
  if (is_null(config.given(), "q_lora_rank")) config.given()["q_lora_rank"].refuse("the indexer needs a query latent");
  require_silu(config["hidden_act"]);
  refuse_unknown_keys(config.given(), {"index_n_heads", "index_head_dim", "index_topk", "index_topk_freq",
                                       "index_topk_pattern", "index_skip_topk_offset", "index_share_for_mtp_iteration",
                                       "indexer_types", "indexer_rope_interleave"});
  rope = read_rope(config, rope_dim);
  indexer.heads = config["index_n_heads"].integer(1, kMaxDim);
  indexer.dim = config["index_head_dim"].integer(rope_dim, kMaxDim);
  indexer.topk = config["index_topk"].integer(1, kMaxTopK);
  indexer.rotates_when_quantised = true;
  override_indexer(overrides);
  cache_kind = CacheKind::latent;
  kv = KvLayout::latent(kv_rank, rope_dim);
  kv_rope_dim = rope_dim;
  read_indexer_roles(config, layers);
  read_expert_layers(config, layers);
  if (expert_layers() < std::ssize(layers)) mlp_width = config["intermediate_size"].integer(1, kMaxWidth);
  if (expert_layers() > 0) experts = read_experts(config);
  draft = {.indexer = IndexerRole::owner, .has_experts = expert_layers() > 0};
  names.skipped = {"mtp."};
  names.drafts_follow_layers = true;
  names.draft = concat("model.layers.", layers.size());
  draft_shares_selection = config["index_share_for_mtp_iteration"].flag_or(false);
  names.draft_norm = ".shared_head.norm";
}

DeepSeekV32Description::DeepSeekV32Description(const Json& config, const IndexerOverrides& overrides)
    : LatentDescription(Config(config, kV32Defaults), overrides) {
  if (layers.size() <= 61) names.skipped.emplace_back("layers.61.");  // the published draft layer
}

Glm5Description::Glm5Description(const Json& config, const IndexerOverrides& overrides)
    : LatentDescription(Config(config, kGlmDefaults), overrides) {
  if (layers.size() <= 78) names.skipped.emplace_back("layers.78.");  // the published draft layer
}

}  // namespace fulmen
