#include <algorithm>
#include <array>

#include "checkpoint/gguf.h"

namespace fulmen {
namespace {

/// A module keeps its ".weight" or ".bias". A whole name is replaced whole.
constexpr auto kNames = std::to_array<std::array<std::string_view, 2>>({
    {"token_embd", "embed_tokens"},
    {"output_norm", "norm"},
    {"output", "lm_head"},
    {"attn_norm", "input_layernorm"},
    {"ffn_norm", "post_attention_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    // Experts
    {"ffn_gate_inp", "mlp.gate"},
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
    {"ffn_gate_exps.weight", "mlp.experts.gate_proj"},
    {"ffn_up_exps.weight", "mlp.experts.up_proj"},
    {"ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps.weight", "mlp.experts.down_proj"},
    {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
    {"ffn_down_shexp", "mlp.shared_experts.down_proj"},
    // Latent attention and its indexer
    {"attn_q_a", "self_attn.q_a_proj"},
    {"attn_q_a_norm", "self_attn.q_a_layernorm"},
    {"attn_q_b", "self_attn.q_b_proj"},
    {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
    {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
    {"attn_kv_b", "self_attn.kv_b_proj"},
    {"attn_k_b", "self_attn.k_b_proj"},
    {"attn_v_b", "self_attn.v_b_proj"},
    {"indexer.attn_q_b", "self_attn.indexer.wq_b"},
    {"indexer.attn_k", "self_attn.indexer.wk"},
    {"indexer.k_norm", "self_attn.indexer.k_norm"},
    {"indexer.proj", "self_attn.indexer.weights_proj"},
    {"nextn.eh_proj", "eh_proj"},
    {"nextn.enorm", "enorm"},
    {"nextn.hnorm", "hnorm"},
    {"nextn.shared_head_norm", "shared_head.norm"},
    // MiniMax M3
    {"indexer.q_proj", "self_attn.indexer.q_proj"},
    {"indexer.k_proj", "self_attn.indexer.k_proj"},
    {"indexer.q_norm", "self_attn.indexer.q_norm"},
    // DeepSeek V4, under the names that it is published with
    {"output_hc_fn.weight", "hc_head_fn"},
    {"output_hc_base.weight", "hc_head_base"},
    {"output_hc_scale.weight", "hc_head_scale"},
    {"hc_attn_fn.weight", "hc_attn_fn"},
    {"hc_attn_base.weight", "hc_attn_base"},
    {"hc_attn_scale.weight", "hc_attn_scale"},
    {"hc_ffn_fn.weight", "hc_ffn_fn"},
    {"hc_ffn_base.weight", "hc_ffn_base"},
    {"hc_ffn_scale.weight", "hc_ffn_scale"},
    {"ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"},
    {"attn_sinks.weight", "attn.attn_sink"},
    {"attn_kv", "attn.wkv"},
    {"attn_output_a", "attn.wo_a"},
    {"attn_output_b", "attn.wo_b"},
    {"attn_compressor_kv", "attn.compressor.wkv"},
    {"attn_compressor_gate", "attn.compressor.wgate"},
    {"attn_compressor_norm", "attn.compressor.norm"},
    {"attn_compressor_ape.weight", "attn.compressor.ape"},
    {"indexer_compressor_kv", "attn.indexer.compressor.wkv"},
    {"indexer_compressor_gate", "attn.indexer.compressor.wgate"},
    {"indexer_compressor_norm", "attn.indexer.compressor.norm"},
    {"indexer_compressor_ape.weight", "attn.indexer.compressor.ape"},
});

}  // namespace

std::string name_from_gguf(std::string_view name) {
  constexpr std::string_view kBlock = "blk.";
  std::string layer;
  if (const std::size_t dot = name.find('.', kBlock.size()); name.starts_with(kBlock) && dot != std::string::npos) {
    layer = concat("layers.", name.substr(kBlock.size(), dot + 1 - kBlock.size()));
    name.remove_prefix(dot + 1);
  }
  const std::string_view module = name.substr(0, name.rfind('.'));
  for (const auto& [stored, published] : kNames) {
    if (stored == name || stored == module) return concat(layer, published, name.substr(stored.size()));
  }
  return concat(layer, name);
}

}  // namespace fulmen
