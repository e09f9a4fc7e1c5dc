#pragma once

// bf16 keys as they are, for CPUs with a bf16 dot product.

#include "kernels/simd/screen_float.h"

namespace fulmen::FULMEN_PATH {

struct Bf16Screen : FloatingScreen<Bf16Screen> {
  using Word = uint32_t;
  using Vector = U32;
  using Sum = F32;
  static constexpr int kPerWord = 2;
  /// Two, which allows for an implementation that truncates.
  static constexpr int kRoundingsPerDimension = 2;

  FULMEN_INLINE static Sum add(Sum sum, Vector keys, Vector query) { return dot_bf16(sum, keys, query); }

  static void store_query_block(const float* block, std::byte* target, int32_t& /*offset*/) {
    for (int i = 0; i < kBlock; ++i) write_unaligned(target, i, to_bf16(block[i]));
  }

  static int pack_keys(const KeyRows& keys, KeyPanel& panel) {
    for (int64_t key = 0; key < kPanelKeys; key += kLanes) {
      pack_rows(&keys.values[key], keys.bytes.values, key, panel);
    }
    return 0;
  }
};

}  // namespace fulmen::FULMEN_PATH
