#pragma once

// Stored elements as vectors of floats.

namespace fulmen::FULMEN_PATH {

struct Fp32Elements {
  static constexpr int64_t kBytes = 4;
  FULMEN_INLINE static F32 read(const std::byte* source) { return load<F32>(source); }
};
struct Fp16Elements {
  static constexpr int64_t kBytes = 2;
  FULMEN_INLINE static F32 read(const std::byte* source) { return load_fp16(source); }
};
struct Bf16Elements {
  static constexpr int64_t kBytes = 2;
  FULMEN_INLINE static F32 read(const std::byte* source) { return load_bf16(source); }
};
/// Gives each value over 256; its reader folds that into the scale.
struct Fp8Elements {
  static constexpr int64_t kBytes = 1;
  FULMEN_INLINE static F32 read(const std::byte* source) { return load_e4m3_over_256(source); }
};

/// Reads 1 .. kLanes elements; the rest are zero.
template <class Elements>
inline F32 read_some(const std::byte* source, int64_t count) {
  const U32 bytes = load_bytes(source, count * Elements::kBytes);
  return Elements::read(reinterpret_cast<const std::byte*>(&bytes));
}

/// Writes `count` elements times `factor`, padded with zeros to whole vectors, which lie `pitch` vectors apart.
template <class Elements, bool Scaled = false>
FULMEN_INLINE void decode_elements(const std::byte* source, int64_t count, float* target, float factor = 1,
                                   int64_t pitch = 1) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const F32 values = Elements::read(source + i * Elements::kBytes);
    store(target + i * pitch, Scaled ? values * factor : values);
  }
  if (i < count) store(target + i * pitch, read_some<Elements>(source + i * Elements::kBytes, count - i) * factor);
}

}  // namespace fulmen::FULMEN_PATH
