// The AVX-512 tiling and all its screens in plain C++, so that every machine tests them.

#define FULMEN_PATH emulated
#define FULMEN_PORTABLE_LANES 16
#include "kernels/simd/prelude.h"

#include "kernels/portable/vector.h"

#include "kernels/portable/vector_bf16.h"

#include "kernels/simd/attention_bf16.h"
#include "kernels/simd/kernels.h"
#include "kernels/simd/matmul_int8.h"
#include "kernels/simd/matmul_transposed_bf16.h"
#include "kernels/simd/screen_best_bf16.h"
#include "kernels/simd/screen_paired.h"

namespace fulmen::emulated {

const KernelSet& kernel_set() {  // NOLINT(misc-use-internal-linkage): support.h declares it
  static constexpr ModelOps kModel =
      kModelOps.with_int8(matmul_int8).with_bf16(kBf16Attention, matmul_bf16, matmul_transposed_bf16);
  static constexpr KernelSet kSet = {"emulated", &kSelectOps</*Integers=*/true, Bf16Screen>, &kModel, {}};
  return kSet;
}

// NOLINTNEXTLINE(misc-use-internal-linkage): as above
const Screen* other_screen(KeyDtype dtype) { return paired_screen(dtype); }
// NOLINTNEXTLINE(misc-use-internal-linkage): as above
const BestScreen* other_best_screen(KeyDtype dtype) { return best_screen<E4m3AsPairs, Bf16AsPairs>(dtype); }

}  // namespace fulmen::emulated
