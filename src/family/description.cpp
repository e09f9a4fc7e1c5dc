#include "family/description.h"

#include <algorithm>
#include <tuple>

namespace fulmen {

ModelDescription::ModelDescription(const Json& root, const Config& config)
    : model_type(root["model_type"].text()),
      vocab_size(config["vocab_size"].integer(1, 16 * kMaxWidth)),
      hidden_size(config["hidden_size"].integer(1, kMaxWidth)),
      heads(config["num_attention_heads"].integer(1, kMaxDim)),
      max_context(config["max_position_embeddings"].integer(1, kMaxContext)),
      norm_eps(static_cast<float>(config["rms_norm_eps"].number_or(1e-6, 0, 1))),
      tied_head(config["tie_word_embeddings"].flag_or(false) || root["tie_word_embeddings"].flag_or(false)),
      storage(root, config.given()),
      layers(config["num_hidden_layers"].integer(1, kMaxLayers)),
      draft_layers(config["num_nextn_predict_layers"].integer_or(0, 0, kMaxLayers)) {
  for (const Json& source : {root, config.given()}) read_eos_tokens(source, eos_tokens);
  require_flag(config["is_causal"], true);
  if (const Json own = config["per_layer_config"]; !own.keys().empty())
    own.refuse("fulmen needs one config for all layers");
  if (const Json file = root["transformers_weights"];
      file.present() && file.text() != kSingleFile && file.text() != kShardIndex) {
    file.refuse(concat("rename that file to ", kSingleFile, " or ", kShardIndex, ", and remove the key"));
  }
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

int64_t ModelDescription::shared_selection_width(int64_t layer) const {
  const auto next = std::find_if(layers.begin() + layer, layers.end(),
                                 [](const LayerSpec& spec) { return spec.indexer != IndexerRole::none; });
  return next != layers.end() && next->indexer == IndexerRole::sharer ? indexer.selection_width() : 0;
}

const LayerSpec& ModelDescription::layer(int64_t index) const {
  if (index < std::ssize(layers)) return layers[index];
  if (!draft) fail(model_type, " has no draft (MTP) layers");
  return *draft;
}

void ModelDescription::add_draft_weights(WeightSizes& sizes) const {
  sizes.plain(Split::none, (2 * hidden_size + 3) * hidden_size);
}

void ModelDescription::keep_only_draft() {
  layers = {layer(std::ssize(layers))};
  is_draft = true;
}

std::string_view ModelDescription::difference(const ModelDescription& other) const {
  const auto differ = [&](const auto& part) { return part(*this) != part(other); };
  using Model = const ModelDescription&;
  if (differ([](Model m) { return std::tie(m.cache_kind, m.storage.is_gguf); }))
    return "its family or its kind of file";
  if (differ([](Model m) { return std::tie(m.vocab_size, m.hidden_size, m.heads, m.kv.kv_heads, m.layers); }))
    return "its sizes or its layers";
  if (differ([](Model m) { return std::tie(m.rope.frequencies, m.rope.amplitude); })) return "RoPE";
  if (differ([](Model m) { return std::tie(m.indexer.topk, m.indexer.keep_last, m.indexer.block_size); }))
    return "its indexer";
  if (differ([](Model m) { return std::tie(m.experts.per_token, m.experts.groups, m.experts.scaling); }))
    return "its routing";
  return norm_eps == other.norm_eps ? "" : "rms_norm_eps";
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

void require_flag(const Json& key, bool supported) {
  if (key.flag_or(supported) != supported) key.refuse(concat("fulmen implements only ", std::boolalpha, supported));
}

void require_silu(const Json& key) {
  if (key.text_or("silu") != "swish") require_text(key, "silu");
}

std::string read_layer_type(const Json& entry) {
  const std::string type = entry.text();
  if (type == "minimax_m3_sparse" || type == "deepseek_sparse_attention") return "indexed_attention";
  return type == "attention" ? "full_attention" : type;
}

bool read_choice(const Json& key, std::string_view no, std::string_view yes) {
  const std::string text = key.text();
  if (text != no && text != yes) key.refuse(concat("it must be ", no, " or ", yes));
  return text == yes;
}

void refuse_unknown_keys(const Json& config, std::initializer_list<std::string_view> known) {
  constexpr std::array kPrefixes = {"index_",    "indexer_", "kv_source", "candidate_",
                                    "compress_", "engram_",  "hc_",       "sparse_"};
  constexpr std::array kUnused = {"null", "false", "0", "[]", "{}"};
  for (const std::string& name : config.keys()) {
    if (std::ranges::none_of(kPrefixes, [&](const char* prefix) { return name.starts_with(prefix); })) continue;
    if (std::ranges::count(known, name) == 0 && std::ranges::count(kUnused, config[name].as_text()) == 0) {
      config[name].refuse(
          "fulmen does not understand that key, so this is probably a newer architecture than it knows");
    }
  }
}

void read_eos_tokens(const Json& source, std::vector<int64_t>& tokens) {
  const Json eos = source["eos_token_id"];
  if (!eos.present()) return;
  for (const Json& token : eos.is_list() ? eos.list() : std::vector{eos}) tokens.push_back(token.integer(0, kMaxIndex));
}

std::vector<Json> per_layer(const Json& key, std::size_t layers) {
  std::vector<Json> entries = key.list();
  if (entries.size() < layers) key.refuse(concat("it needs an entry for each of the ", layers, " layers"));
  entries.erase(entries.begin() + static_cast<int64_t>(layers), entries.end());
  return entries;
}

}  // namespace fulmen
