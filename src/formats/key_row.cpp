#include "formats/key_row.h"

#include "base/names.h"
#include "formats/numbers.h"

namespace fulmen {
namespace {

constexpr Names<KeyDtype, 7> kNames = {{{{"fp8", KeyDtype::fp8},
                                         {"mxfp4", KeyDtype::mxfp4},
                                         {"bf16", KeyDtype::bf16},
                                         {"fp32", KeyDtype::fp32},
                                         {"fp8_e4m3", KeyDtype::fp8},
                                         {"bfloat16", KeyDtype::bf16},
                                         {"float32", KeyDtype::fp32}}}};

struct BlockScale {
  int exponent;
  bool all_finite;
};

BlockScale block_scale(const float* block, int64_t count, const ScaleRule& rule) {
  int32_t largest = 0;
  int32_t not_finite = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = magnitude_bits(block[i]);
    const int32_t is_finite = bits < kInfinityBits ? -1 : 0;
    largest = std::max(largest, bits & is_finite);
    not_finite |= ~is_finite;
  }
  return {rule.exponent(std::bit_cast<float>(largest)), not_finite == 0};
}

void encode_fp8(const float* key, int64_t dim, uint8_t* __restrict codes, std::byte* scales) {
  for (int64_t first = 0; first < dim; first += kFp8Block) {
    const int64_t count = std::min(kFp8Block, dim - first);
    const int exponent = block_scale(key + first, count, kFp8Scale).exponent;
    const float inverse = power_of_two(-exponent);
    for (int64_t i = first; i < first + count; ++i) codes[i] = to_e4m3(key[i] * inverse);
    write_unaligned(scales, first / kFp8Block, power_of_two(exponent));
  }
}

void encode_mxfp4(const float* key, int64_t dim, uint8_t* __restrict pairs, uint8_t* scales) {
  for (int64_t first = 0; first < dim; first += kMxfp4Block) {
    const BlockScale scale = block_scale(key + first, kMxfp4Block, kMxfp4Scale);
    const float inverse = power_of_two(-scale.exponent);
    std::array<uint8_t, kMxfp4Block> codes{};
    for (int64_t i = 0; i < kMxfp4Block; ++i) codes[i] = to_e2m1(key[first + i] * inverse);
    for (int64_t i = 0; i < kMxfp4Block / 2; ++i) {
      pairs[first / 2 + i] = static_cast<uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
    }
    scales[first / kMxfp4Block] = scale.all_finite ? static_cast<uint8_t>(scale.exponent + 127) : kE8m0Nan;
  }
}

}  // namespace

KeyDtype parse_key_dtype(std::string_view text) { return kNames.parse("indexer dtype", text); }
std::string_view name_of(KeyDtype dtype) { return kNames.name_of(dtype); }

KeyBytes key_bytes(KeyDtype dtype, int64_t dim) {
  if (dim <= 0 || dim % 32 != 0 || dim > kMaxDim) {
    fail("the indexer's head dimension is ", dim, "; it must be a multiple of 32, from 32 to ", kMaxDim,
         " (pad with zeros)");
  }
  switch (dtype) {
    case KeyDtype::fp32: return {4 * dim, 0};
    case KeyDtype::bf16: return {2 * dim, 0};
    case KeyDtype::fp8: return {dim, 4 * ceil_div(dim, kFp8Block)};
    case KeyDtype::mxfp4: return {dim / 2, dim / kMxfp4Block};
  }
  fail("unknown indexer dtype number ", static_cast<int>(dtype));
}

void encode_key(KeyDtype dtype, const float* key, int64_t dim, std::byte* values, std::byte* scales) {
  auto* codes = reinterpret_cast<uint8_t*>(values);
  switch (dtype) {
    case KeyDtype::fp32: std::memcpy(values, key, dim * sizeof(float)); break;
    case KeyDtype::bf16:
      for (int64_t i = 0; i < dim; ++i) write_unaligned(values, i, to_bf16(key[i]));
      break;
    case KeyDtype::fp8: encode_fp8(key, dim, codes, scales); break;
    case KeyDtype::mxfp4: encode_mxfp4(key, dim, codes, reinterpret_cast<uint8_t*>(scales)); break;
  }
}

template <class Real>
void decode_key(KeyDtype dtype, const std::byte* values, const std::byte* scales, int64_t dim, Real* key) {
  const auto* codes = reinterpret_cast<const uint8_t*>(values);
  switch (dtype) {
    case KeyDtype::fp32:
      for (int64_t i = 0; i < dim; ++i) key[i] = read_unaligned<float>(values, i);
      break;
    case KeyDtype::bf16:
      for (int64_t i = 0; i < dim; ++i) key[i] = from_bf16(read_unaligned<uint16_t>(values, i));
      break;
    case KeyDtype::fp8:
      for (int64_t first = 0; first < dim; first += kFp8Block) {
        const Real scale = read_unaligned<float>(scales, first / kFp8Block);
        for (int64_t i = first; i < std::min(first + kFp8Block, dim); ++i) key[i] = kE4m3Values[codes[i]] * scale;
      }
      break;
    case KeyDtype::mxfp4:
      for (int64_t first = 0; first < dim; first += kMxfp4Block) {
        const Real scale = from_e8m0(read_unaligned<uint8_t>(scales, first / kMxfp4Block));
        for (int64_t i = first; i < first + kMxfp4Block; i += 2) {
          const uint8_t pair = codes[i / 2];
          key[i] = kE2m1Values[pair & 15] * scale;
          key[i + 1] = kE2m1Values[pair >> 4] * scale;
        }
      }
      break;
  }
}

template void decode_key(KeyDtype, const std::byte*, const std::byte*, int64_t, float*);
template void decode_key(KeyDtype, const std::byte*, const std::byte*, int64_t, double*);

}  // namespace fulmen
