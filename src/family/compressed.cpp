#include "family/compressed.h"

namespace fulmen {
namespace {

constexpr int64_t kMaxStreams = 64;
constexpr int64_t kMaxRatio = 4096;

constexpr std::string_view kDefaults = R"({"vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43,
    "num_attention_heads": 64, "max_position_embeddings": 1048576, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8,
    "o_lora_rank": 1024, "sliding_window": 128, "rope_theta": 10000, "compress_rope_theta": 160000,
    "partial_rotary_factor": 0.125, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "index_n_heads": 64,
    "index_head_dim": 128, "index_topk": 512, "n_routed_experts": 256, "num_experts_per_tok": 6, "num_hash_layers": 3,
    "moe_intermediate_size": 2048, "routed_scaling_factor": 1.5, "swiglu_limit": 10})";

constexpr auto kRenamings = std::to_array<Renaming>({
    {"embed_tokens.", "embed."},
    {"lm_head.", "head."},
    {"hc_head.hc_", "hc_head_"},
    {".attn_hc.", ".hc_attn_"},
    {".ffn_hc.", ".hc_ffn_"},
    {".input_layernorm.", ".attn_norm."},
    {".post_attention_layernorm.", ".ffn_norm."},
    {".self_attn.", ".attn."},
    {".q_a_proj.", ".wq_a."},
    {".q_a_norm.", ".q_norm."},
    {".q_a_layernorm.", ".q_norm."},
    {".kv_a_layernorm.", ".kv_norm."},
    {".q_b_proj.", ".wq_b."},
    {".kv_proj.", ".wkv."},
    {".o_a_proj.", ".wo_a."},
    {".o_b_proj.", ".wo_b."},
    {".sinks", ".attn_sink"},
    {".attn.norm.", ".attn.kv_norm."},  // save_pretrained renames it with the compressors' norms
    {".scorer.", "."},
    {".compressor.indexer.weights_proj.", ".indexer.weights_proj."},
    {".compressor.indexer.wq_b.", ".indexer.wq_b."},
    {".compressor.indexer.", ".indexer.compressor."},
    {".compressor.gate_proj.", ".compressor.wgate."},
    {".compressor.kv_norm.", ".compressor.norm."},
    {".position_bias", ".ape"},
    {".mlp.", ".ffn."},
    {".e_score_correction_bias", ".bias"},
    {".gate_proj.", ".w1."},
    {".up_proj.", ".w3."},
    {".down_proj.", ".w2."},
});

enum class Attention : uint8_t { window, indexed, heavy };
constexpr std::array<std::string_view, 3> kLayerTypes = {"sliding_attention", "compressed_sparse_attention",
                                                         "heavily_compressed_attention"};

/// With any draft layers' after the model's own. The published compress_ratios only name the types.
std::vector<Attention> read_attention(const Config& config, std::size_t layers) {
  std::vector<Attention> types;
  if (const Json names = config["layer_types"]; names.present()) {
    for (const Json& entry : per_layer(names, layers)) {
      const auto index = std::ranges::find(kLayerTypes, entry.text()) - kLayerTypes.begin();
      if (index == std::ssize(kLayerTypes)) {
        entry.refuse(concat("it must be ", kLayerTypes[0], ", ", kLayerTypes[1], " or ", kLayerTypes[2]));
      }
      types.push_back(static_cast<Attention>(index));
    }
  } else if (const Json ratios = config["compress_ratios"]; ratios.present()) {
    per_layer(ratios, layers);
    for (const Json& entry : ratios.list()) {
      const int64_t ratio = entry.integer(0, kMaxWidth);
      if (ratio != 0 && ratio != 4 && ratio != 128) entry.refuse("fulmen knows only 0, 4 and 128");
      types.push_back(ratio == 0 ? Attention::window : ratio == 4 ? Attention::indexed : Attention::heavy);
    }
  } else {
    for (std::size_t i = 0; i < layers; ++i)
      types.push_back(i > 1 && i % 2 == 1 ? Attention::indexed : Attention::heavy);
  }
  return types;
}

int64_t read_ratio(const Config& config, Attention type) {
  if (type == Attention::window) return 0;
  const bool indexed = type == Attention::indexed;
  return config[indexed ? "compress_rate_csa" : "compress_rate_hca"]
      .or_else(config["compress_rates"][kLayerTypes[static_cast<std::size_t>(type)]])
      .integer_or(indexed ? 4 : 128, 2, kMaxRatio);
}

}  // namespace

DeepSeekV4Description::DeepSeekV4Description(const Json& config, const IndexerOverrides& overrides)
    : DeepSeekV4Description(Config(config, kDefaults), overrides) {}

DeepSeekV4Description::DeepSeekV4Description(const Config& config, const IndexerOverrides& overrides)
    : ModelDescription(config.given(), config),
      query_rank(config["q_lora_rank"].integer(1, kMaxWidth)),
      head_dim(config["head_dim"].integer(2, kMaxDim)),
      output_groups(config["o_groups"].integer(1, kMaxDim)),
      output_rank(config["o_lora_rank"].integer(1, kMaxDim)),
      streams(config["hc_mult"].integer(1, kMaxStreams)),
      sinkhorn_rounds(std::max<int64_t>(config["hc_sinkhorn_iters"].integer(0, 1000), 1)),
      mixing_eps(static_cast<float>(config["hc_eps"].number(0, 1))) {
  require_silu(config["hidden_act"]);
  if (heads * head_dim % output_groups != 0) config["o_groups"].refuse("it must divide num_attention_heads * head_dim");
  refuse_unknown_keys(config.given(), {"index_n_heads", "index_head_dim", "index_topk", "compress_ratios",
                                       "compress_rates", "compress_rate_csa", "compress_rate_hca",
                                       "compress_rope_theta", "hc_mult", "hc_eps", "hc_sinkhorn_iters"});
  names = {.prefix = "",
           .embedding = "embed",
           .head = "head",
           .experts = "ffn",
           .router_bias = "gate.bias",
           .routed = kNumberedMatrices,
           .shared = kNumberedMatrices,
           .renamings = kRenamings,
           .skipped = {"mtp."},
           .draft = "mtp.0"};
  cache_kind = CacheKind::compressed;
  kv = {1, head_dim, head_dim, 0};
  if (storage.matrices.scale_bytes == 4) storage.matrices.scale_bytes = 1;  // stored as exponents
  if (storage.experts.scale_bytes == 4) storage.experts.scale_bytes = 1;
  read_ropes(config);
  indexer.heads = config["index_n_heads"].integer(1, kMaxDim);
  indexer.dim = config["index_head_dim"].integer(1, kMaxDim);
  indexer.topk = config["index_topk"].integer(1, kMaxTopK);
  indexer.compression = read_ratio(config, Attention::indexed);
  indexer.rotates_when_quantised = true;
  override_indexer(overrides);
  read_experts(config);
  read_layers(config);
  if (selecting_layers() > 0 && indexer.dim < kv_rope_dim) {
    config["index_head_dim"].refuse(concat("it must be at least RoPE's ", kv_rope_dim, " dimensions"));
  }
}

void DeepSeekV4Description::read_ropes(const Config& config) {
  // transformers saves an object for each kind of layer. The published one is for those that compress.
  const Json parameters = rope_parameters(config.given());
  const Json main = parameters["main"];
  const bool nested = main.present() && parameters["compress"].present();
  const Json compress = nested ? parameters["compress"] : parameters;
  const auto dims = [&](const Json& own) {
    if (nested && own["partial_rotary_factor"].present()) return rotated_dims(own["partial_rotary_factor"], head_dim);
    return config.given()["partial_rotary_factor"].present() || !config["qk_rope_head_dim"].present()
               ? rotated_dims(config["partial_rotary_factor"], head_dim)
               : config["qk_rope_head_dim"].integer(2, head_dim);
  };
  kv_rope_dim = check_range("RoPE's share of head_dim", dims(compress), 2, head_dim);
  if (dims(main) != kv_rope_dim) main.refuse("fulmen needs one partial_rotary_factor for all layers");
  const auto make = [&](const Json& own, std::string_view flat_theta) {
    const Json theta = nested ? own["rope_theta"].or_else(config["rope_theta"]) : config[flat_theta];
    return make_rope(own, {kv_rope_dim, theta.number(2, 1e15), max_context, own["original_max_position_embeddings"]});
  };
  rope = make(nested ? main : Json::parse("{}", "plain RoPE"), "rope_theta");
  compressed_rope = make(compress, "compress_rope_theta");
  // In the published form, YaRN has no gain unless it names one.
  if (!nested && !compress["attention_factor"].present() && !is_null(compress, "attention_factor")) {
    compressed_rope.amplitude = 1;
  }
}

void DeepSeekV4Description::read_experts(const Config& config) {
  require_text(config["topk_method"], "noaux_tc");
  const bool sigmoid =
      config["scoring_func"].present() && read_choice(config["scoring_func"], "sqrtsoftplus", "sigmoid");
  experts.score = sigmoid ? RouterScore::sigmoid : RouterScore::root_of_softplus;
  experts.count = config["num_local_experts"].or_else(config["n_routed_experts"]).integer(1, 65536);
  experts.per_token = config["num_experts_per_tok"].integer(1, experts.count);
  experts.width = config["intermediate_size"].or_else(config["moe_intermediate_size"]).integer(1, kMaxWidth);
  experts.shared_width = experts.width;
  experts.scaling = static_cast<float>(config["routed_scaling_factor"].number(0, 1e6));
  activation.limit = static_cast<float>(config["swiglu_limit"].number(1e-3, 1e30));
  mlp_bias = config["mlp_bias"].flag_or(false);
}

void DeepSeekV4Description::read_layers(const Config& config) {
  const int64_t window = config["sliding_window"].integer(1, kMaxWidth);
  const auto layer_with = [&](Attention type) -> LayerSpec {
    const bool indexed = type == Attention::indexed;
    const CompressorShape both = {read_ratio(config, type), head_dim + (indexed ? indexer.dim : 0), indexed};
    return {.indexer = indexed ? IndexerRole::owner : IndexerRole::none,
            .has_experts = true,
            .compression = both.ratio,
            .window = window,
            .state_rows = both.groups() * both.ratio,
            .state_width = 2 * both.channels()};  // values and gates
  };
  const std::vector<Attention> types = read_attention(config, layers.size());
  const Json given = config["mlp_layer_types"];
  const std::vector<Json> routing = given.present() ? per_layer(given, layers.size()) : std::vector<Json>();
  for (int64_t i = 0; i < std::ssize(layers); ++i) {
    layers[i] = layer_with(types[i]);
    layers[i].routes_by_hash = routing.empty() ? i < config["num_hash_layers"].integer(0, kMaxLayers)
                                               : read_choice(routing[i], "moe", "hash_moe");
  }
  draft = layer_with(types.size() > layers.size() ? types[layers.size()] : Attention::window);
}

void DeepSeekV4Description::add_draft_weights(WeightSizes& sizes) const {
  sizes.matrix("mtp.0.e_proj", Split::none, hidden_size, hidden_size, 2);
  sizes.plain(Split::none, 3 * hidden_size);
  sizes.floats(Split::none, streams * (residual_width() + 1) + 1);  // its head's stream mixer
}

}  // namespace fulmen
