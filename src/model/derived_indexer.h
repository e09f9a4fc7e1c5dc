#pragma once

#include "model/pass.h"

namespace fulmen {

/// An indexer made of a dense layer's own queries and keys, with no training:
///
///     score[t, s] = sum over heads of relu(logit[t, s] - lse[t] + margin)
///
/// where lse is the head's log-sum-exp over the positions that are always kept. Each term is then close to the log of
/// an attention weight, cut off where that weight stops mattering.
/// `attention` is the layer's dense attention, and the queries and keys are the pass's, after RoPE.
void select_derived(const Pass& pass, int64_t layer, const IndexerSpec& spec, const AttentionParams& attention,
                    const Tensor& queries, const Tensor& keys);

}  // namespace fulmen
