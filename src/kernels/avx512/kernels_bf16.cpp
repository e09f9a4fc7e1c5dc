// The AVX-512 path as it suits AMD's cores: vdpbf16ps for bf16 keys and activations, and Winograd's inner product in
// the integer screens.

#define FULMEN_PATH avx512bf16
#include "kernels/simd/prelude.h"

FULMEN_BEGIN_TARGET("avx2,fma,f16c,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")
#include "kernels/avx512/vector.h"

#include "kernels/avx512/vector_bf16.h"

#include "kernels/simd/attention_bf16.h"
#include "kernels/simd/matmul_transposed_bf16.h"
#include "kernels/simd/peak.h"
#include "kernels/simd/screen_best_bf16.h"
#include "kernels/simd/screen_paired.h"
FULMEN_END_TARGET

namespace fulmen::avx512bf16 {

const KernelSet& kernel_set() {
  const KernelSet& base = avx512::kernel_set();
  static const SelectOps select = base.select->with_screens(
      [](KeyDtype dtype) {
        if (const Screen* screen = paired_screen(dtype)) return screen;
        return dtype == KeyDtype::bf16 ? &kScreen<Bf16Screen> : avx512::kernel_set().select->fastest_screen(dtype);
      },
      best_screen<E4m3AsPairs, Bf16AsPairs>);
  static const ModelOps model = base.model->with_bf16(kBf16Attention, matmul_bf16, matmul_transposed_bf16);
  static const PeakProbe probes[] = {
      base.probes[0], {"vdpbf16ps", Arithmetic::bf16, peak_loop<Bf16Screen>}, base.probes[1]};
  static const KernelSet set = {"avx512bf16", &select, &model, probes, base.read};
  return set;
}

}  // namespace fulmen::avx512bf16
