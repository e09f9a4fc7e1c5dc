#include "family/llama.h"

#include <algorithm>
#include <utility>

namespace fulmen {
namespace {

/// Always attended, where K allows. Together they fill one block of the attention kernel.
constexpr int64_t kFirstTokens = 4;
constexpr int64_t kWindow = 60;

constexpr std::string_view kLlamaDefaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048})";
constexpr std::string_view kQwen2Defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768})";
constexpr std::string_view kQwen3Defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 32768,
    "head_dim": 128})";

int64_t read_kv_heads(const Config& config, int64_t heads) {
  constexpr std::string_view kKey = "num_key_value_heads";
  return is_null(config.given(), kKey) ? heads : config[kKey].integer_or(heads, 1, heads);
}

/// The first entry of layer_types that asks for a sliding window.
std::optional<Json> sliding_type(const Json& config, std::size_t layers) {
  std::optional<Json> key;
  if (!config["layer_types"].present()) return key;
  for (const Json& entry : per_layer(config["layer_types"], layers)) {
    const std::string type = read_layer_type(entry);
    if (type != "full_attention" && type != "sliding_attention") require_text(entry, "full_attention");
    if (type == "sliding_attention" && !key) key = entry;
  }
  return key;
}

/// Qwen may instead give one to the layers from max_window_layers on.
std::optional<Json> qwens_sliding_key(const Json& config, std::size_t layers) {
  if (config["layer_types"].present()) return sliding_type(config, layers);
  const Json key = config["use_sliding_window"];
  const bool slides = key.flag_or(false) && !is_null(config, "sliding_window") &&
                      std::cmp_less(config["max_window_layers"].integer_or(28, 0, kMaxIndex), layers);
  return slides ? std::optional(key) : std::nullopt;
}

/// A sliding window, which `key` asks for, has no effect while no context outgrows it.
void keep_within_window(const std::optional<Json>& key, const Json& config, ModelDescription& model) {
  if (!key) return;
  const int64_t window = config["sliding_window"].integer_or(4096, 1, kMaxIndex);
  if (window < model.max_context) {
    key->refuse(concat("fulmen implements only full attention for this family, so stay within the sliding window: ",
                       "set max_position_embeddings to ", window, " in json_model_override_args"));
  }
  model.rope.stretched_context = std::min(model.rope.stretched_context, static_cast<double>(window));
}

}  // namespace

LlamaDescription::LlamaDescription(const Json& config, const IndexerOverrides& overrides)
    : LlamaDescription(Config(config, kLlamaDefaults), overrides) {
  keep_within_window(sliding_type(config, layers.size()), config, *this);
  qkv_bias = output_bias = config["attention_bias"].flag_or(false);
  mlp_bias = config["mlp_bias"].flag_or(false);
  if (storage.is_gguf) pairing = RopePairing::neighbours;  // llama.cpp has reordered the rows to suit
}

Qwen2Description::Qwen2Description(const Json& config, const IndexerOverrides& overrides)
    : LlamaDescription(Config(config, kQwen2Defaults), overrides) {
  keep_within_window(qwens_sliding_key(config, layers.size()), config, *this);
  qkv_bias = true;
}

Qwen3Description::Qwen3Description(const Json& config, const IndexerOverrides& overrides)
    : LlamaDescription(Config(config, kQwen3Defaults), overrides) {
  keep_within_window(qwens_sliding_key(config, layers.size()), config, *this);
  qkv_bias = output_bias = config["attention_bias"].flag_or(false);
  head_norms = true;
}

LlamaDescription::LlamaDescription(const Config& config, const IndexerOverrides& overrides)
    : ModelDescription(config.given(), config),
      kv_heads(read_kv_heads(config, heads)),
      head_dim(check_range("head_dim", config["head_dim"].integer_or(hidden_size / heads, 2, kMaxDim), 2, kMaxDim)) {
  if (heads % kv_heads != 0) config["num_key_value_heads"].refuse("it must divide num_attention_heads");
  require_silu(config["hidden_act"]);
  mlp_width = config["intermediate_size"].integer(1, kMaxWidth);
  rope = read_rope(config, head_dim);
  kv = KvLayout::grouped(kv_heads, head_dim);
  if (overrides.trained) {
    take_indexer(overrides);
  } else if (overrides.topk) {
    derive_indexer(*overrides.topk, overrides);
  } else if (overrides.keep_first || overrides.keep_last) {
    fail(
        "index_keep_first and index_window need an indexer, and this model has none; set indexer, or index_topk to "
        "derive one");
  }
}

void LlamaDescription::take_indexer(const IndexerOverrides& overrides) {
  const TrainedIndexer& trained = *(trained_indexer = overrides.trained);
  if (trained.layers.size() != layers.size())
    trained.refuse_model(concat("has ", layers.size(), " layers, not ", trained.layers.size()));
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const TrainedIndexer::Layer& own = trained.layers[i];
    layers[i].indexer = own.selects() ? IndexerRole::owner : own.is_dense ? IndexerRole::none : IndexerRole::sharer;
    const bool fits = own.keys.inputs == kv_heads * head_dim && own.queries.inputs == heads * head_dim &&
                      own.head_weights.inputs == own.queries.inputs;
    if ((own.selects() && !fits) || std::ssize(own.probes) > 3 * std::min(hidden_size, mlp_width))
      trained.refuse_model("has layers of another shape");
  }
  indexer = {.heads = trained.heads, .dim = trained.dim, .topk = trained.topk, .default_dtype = KeyDtype::int8};
  // A smaller K shrinks the forced positions with it.
  const int64_t topk = std::clamp<int64_t>(overrides.topk.value_or(trained.topk), 1, trained.topk);
  indexer.keep_first = std::min(trained.keep_first, topk == trained.topk ? topk : topk / 4);
  indexer.keep_last = std::min(ceil_div(trained.keep_last * topk, trained.topk), topk - indexer.keep_first);
  override_indexer(overrides);
}

void LlamaDescription::derive_indexer(int64_t topk, const IndexerOverrides& overrides) {
  derives_indexer = true;
  for (LayerSpec& layer : layers) layer.indexer = IndexerRole::owner;
  // An index key is every KV head's key, then a constant that carries each query's threshold.
  indexer.heads = heads;
  indexer.dim = round_up(kv_heads * head_dim + 1, 32);
  indexer.keep_first = std::min(kFirstTokens, topk / 4);
  indexer.keep_last = std::clamp<int64_t>(topk / 4, 1, kWindow);
  override_indexer(overrides);
  check_range("index_window of a derived indexer", indexer.keep_last, 1, indexer.topk);
}

}  // namespace fulmen
