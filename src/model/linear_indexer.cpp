#include "model/linear_indexer.h"

#include <cmath>

#include "model/selection.h"

namespace fulmen {
namespace {

/// Reading a packed matrix rearranges all of it.
constexpr int64_t kProbedLayers = 4;

Linear load_map(const LlamaDescription& model, WeightLoader& weights, const TrainedIndexer::Map& map) {
  const auto values = std::make_shared<std::vector<uint16_t>>(map.weight);
  // It was trained on transformers' order of each head's dimensions, and llama.cpp interleaves their halves.
  for (int64_t i = 0; model.storage.is_gguf && model.model_type == "llama" && i < std::ssize(*values); ++i) {
    const int64_t place = i % model.head_dim;
    (*values)[i] = map.weight[i - place + place / 2 + place % 2 * (model.head_dim / 2)];
  }
  return weights.given({.data = reinterpret_cast<const std::byte*>(values->data()),
                        .type = WeightType::bf16,
                        .rows = std::ssize(map.bias),
                        .columns = map.inputs,
                        .owner = values},
                       map.bias);
}

bool resembles(const WeightMatrix& matrix, std::span<const float> probe) {
  std::vector<float> row(matrix.columns);
  matrix.read(0, 0, matrix.columns, row.data());
  double dot = 0;
  double own = 0;
  double theirs = 0;
  bool is_equal = true;
  for (std::size_t i = 0; i < probe.size(); ++i) {
    dot += double{row[i]} * probe[i];
    own += double{row[i]} * row[i];
    theirs += double{probe[i]} * probe[i];
    is_equal &=
        std::abs(row[i] - probe[i]) <= 0x1p-8F * std::abs(probe[i]) + 0x1p-24F;  // but for bf16's or fp16's rounding
  }
  // AWQ also scales each column, so of a quantised row only the rough direction is left.
  return weight_bytes(matrix.type, 256) >= 512 ? is_equal : dot >= 0.5 * std::sqrt(own * theirs);
}

}  // namespace

LinearIndexer::LinearIndexer(const LlamaDescription& model, WeightLoader& weights, int64_t layer)
    : spec_(model.indexer),
      layer_(layer),
      keys_(load_map(model, weights, model.trained_indexer->layers[layer].keys)),
      queries_(load_map(model, weights, model.trained_indexer->layers[layer].queries)),
      head_weights_(load_map(model, weights, model.trained_indexer->layers[layer].head_weights)) {}

void LinearIndexer::select(const Pass& pass, const Tensor& queries, const Tensor& keys) const {
  const Temporaries scope(pass);
  const Tensor ik = pass.temporary(spec_.dim);
  project(pass, {keys_(keys, ik)});
  const CacheIndices tokens = pass.inputs.of_tokens();
  if (pass.longest_context <= spec_.topk) {  // nothing has to be chosen
    store_index_keys(pass, layer_, spec_, tokens, ik);
    for (const auto [first, count] : pass.indexer_chunks) {
      pass.backend.run(KeptPositions{tokens.lengths + first, count, 0, spec_.topk, pass.selected + first * spec_.topk});
    }
    return;
  }
  select_positions(pass, layer_, spec_, tokens, ik, [&](RowRange rows, const Tensor& iq, const Tensor& w) {
    const Tensor own = queries.slice(rows.first, rows.count);
    project(pass, {queries_(own, iq), head_weights_(own, w)});
  });
}

void check_indexer_belongs(const ModelDescription& model, const Checkpoint& checkpoint, LayerRange layers,
                           Executor& threads) {
  const TrainedIndexer& trained = *model.trained_indexer;
  const int64_t hidden = model.hidden_size;
  for (int64_t layer = layers.first; layer < layers.end; layer += ceil_div(layers.end - layers.first, kProbedLayers)) {
    std::span<const float> probes = trained.layers[layer].probes;
    const std::size_t width = probes.size() / 3;
    for (const auto& [name, rows, columns] : {std::tuple("self_attn.q_proj", model.heads * model.kv.key_dim, hidden),
                                              std::tuple("self_attn.k_proj", model.kv.value_offset, hidden),
                                              std::tuple("mlp.down_proj", hidden, model.mlp_width)}) {
      const std::string module = concat("layers.", layer, ".", name);
      if (!resembles(checkpoint.matrix(module, rows, columns, &threads), probes.first(width)))
        trained.refuse_model(concat("has other weights in ", module));
      probes = probes.subspan(width);
    }
  }
}

}  // namespace fulmen
