#include "model/rope.h"

#include <cmath>

namespace fulmen {
namespace {

template <int64_t Step>
void turn(float* __restrict first, float* __restrict second, const float* cosines, const float* sines, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float a = first[i * Step];
    const float b = second[i * Step];
    first[i * Step] = a * cosines[i] - b * sines[i];
    second[i * Step] = a * sines[i] + b * cosines[i];
  }
}

}  // namespace

Rope::Rope(const RopeSpec& spec, std::span<const int32_t> lengths) : pairs_(std::ssize(spec.frequencies)) {
  for (const int32_t length : lengths) {
    for (const float frequency : spec.frequencies) {
      // The angle is rounded to float32, as it was in training.
      const double angle = static_cast<float>(length - 1) * frequency;
      cosines_.push_back(static_cast<float>(std::cos(angle)) * spec.amplitude);
      sines_.push_back(static_cast<float>(std::sin(angle)) * spec.amplitude);
    }
  }
}

void Rope::rotate(int64_t row, RopePairing pairing, float* x) const {
  if (pairing == RopePairing::halves) {
    turn<1>(x, x + pairs_, &cosines_[row * pairs_], &sines_[row * pairs_], pairs_);
  } else {
    turn<2>(x, x + 1, &cosines_[row * pairs_], &sines_[row * pairs_], pairs_);
  }
}

}  // namespace fulmen
