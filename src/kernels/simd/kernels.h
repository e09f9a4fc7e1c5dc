#pragma once

// All the tilings, gathered into a path's tables.

#include "kernels/simd/attention.h"
#include "kernels/simd/attention_gathered.h"
#include "kernels/simd/candidates.h"
#include "kernels/simd/exact.h"
#include "kernels/simd/matmul.h"
#include "kernels/simd/matmul_transposed.h"
#include "kernels/simd/peak.h"
#include "kernels/simd/rounding.h"
#include "kernels/simd/screen_best.h"
#include "kernels/simd/screens.h"

namespace fulmen::FULMEN_PATH {

/// Given whether the path has integer dot products, and its screen for bf16.
template <bool Integers, class Bf16>
const Screen* fastest_screen(KeyDtype dtype) {
  if constexpr (Integers) {
    if (const Screen* screen = integer_screen(dtype)) return screen;
  }
  return dtype == KeyDtype::bf16 ? &kScreen<Bf16> : &kScreen<FloatScreen>;
}

template <bool Integers, class Bf16 = WidenedBf16Screen>
inline constexpr SelectOps kSelectOps = {round_head,
                                         fastest_screen<Integers, Bf16>,
                                         &kScreen<FloatScreen>,
                                         best_screen<E4m3AsFloats, Bf16AsFloats>,
                                         exact_scores,
                                         admit,
                                         ranked_value,
                                         largest_of,
                                         drop_below};

inline constexpr ModelOps kModelOps = {{attend, attend_gathered<WidenedProducts>}, matmul, matmul_transposed, swiglu};

}  // namespace fulmen::FULMEN_PATH
