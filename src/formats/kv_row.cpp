#include "formats/kv_row.h"

#include <cfloat>

#include "base/names.h"
#include "formats/key_row.h"
#include "formats/numbers.h"

namespace fulmen {
namespace {

constexpr Names<KvDtype, 8> kKvDtypeNames = {{{{"bf16", KvDtype::bf16},
                                               {"fp32", KvDtype::fp32},
                                               {"fp8", KvDtype::fp8},
                                               {"fp8_ds_mla", KvDtype::fp8_ds_mla},
                                               {"fp8_ds_v4", KvDtype::fp8_ds_v4},
                                               {"bfloat16", KvDtype::bf16},
                                               {"float32", KvDtype::fp32},
                                               {"fp8_e4m3", KvDtype::fp8}}}};

void encode_mla_row(const KvFormat& format, const float* values, std::byte* row) {
  const MlaRow mla = format.mla();
  for (int64_t first = 0; first < mla.rank; first += MlaRow::kGroup) {
    const int64_t count = std::min(MlaRow::kGroup, mla.rank - first);
    const float scale = std::max(largest_finite(values + first, count).magnitude / kE4m3Max, FLT_MIN);
    for (int64_t i = first; i < first + count; ++i) write_unaligned(row, i, to_e4m3(values[i] / scale));
    write_unaligned(row + mla.scale_offset(first), 0, scale);
  }
  std::byte* rope = row + mla.rope_offset();
  for (int64_t i = mla.rank; i < format.width; ++i) write_unaligned(rope, i - mla.rank, to_bf16(values[i]));
}

float mla_row_value(MlaRow mla, const std::byte* row, int64_t index) {
  if (index >= mla.rank) return from_bf16(read_unaligned<uint16_t>(row + mla.rope_offset(), index - mla.rank));
  return kE4m3Values[read_unaligned<uint8_t>(row, index)] * read_unaligned<float>(row + mla.scale_offset(index));
}

void encode_v4_row(const KvFormat& format, const float* values, std::byte* row, std::byte* scales) {
  const V4Row v4 = format.v4();
  std::fill_n(scales, v4.exponent_bytes(), std::byte{0});
  for (int64_t first = 0; first < v4.codes; first += V4Row::kGroup) {
    const int64_t count = std::min(V4Row::kGroup, v4.codes - first);
    const int exponent = kFp8Scale.exponent(largest_finite(values + first, count).magnitude);
    const float inverse = power_of_two(-exponent);
    for (int64_t i = first; i < first + count; ++i) write_unaligned(row, i, to_e4m3(values[i] * inverse));
    scales[first / V4Row::kGroup] = static_cast<std::byte>(exponent + 127);
  }
  for (int64_t i = v4.codes; i < format.width; ++i) write_unaligned(row + v4.codes, i - v4.codes, to_bf16(values[i]));
}

float v4_row_value(V4Row v4, const std::byte* row, const std::byte* scales, int64_t index) {
  if (index >= v4.codes) return from_bf16(read_unaligned<uint16_t>(row + v4.offset(index)));
  return kE4m3Values[read_unaligned<uint8_t>(row, index)] *
         from_e8m0(read_unaligned<uint8_t>(scales, index / V4Row::kGroup));
}

}  // namespace

KvDtype parse_kv_dtype(std::string_view text) { return kKvDtypeNames.parse("attention cache dtype", text); }
std::string_view name_of(KvDtype dtype) { return kKvDtypeNames.name_of(dtype); }

int64_t kv_row_bytes(KvDtype dtype, int64_t width, int64_t rope_dim) {
  switch (dtype) {
    case KvDtype::fp32: return checked_product("a cache row", width, 4);
    case KvDtype::bf16: return checked_product("a cache row", width, 2);
    case KvDtype::fp8: return checked_product("a cache row", width, 1);
    case KvDtype::fp8_ds_mla:
    case KvDtype::fp8_ds_v4:
      check_range("the cache row's width", width, 0, kMaxIndex);
      check_range("the cache row's rope_dim", rope_dim, 0, width);
      if (dtype == KvDtype::fp8_ds_v4) return width + rope_dim + V4Row{width - rope_dim}.exponent_bytes();
      return MlaRow{width - rope_dim}.rope_offset() + 2 * rope_dim;
  }
  fail("unknown attention cache dtype number ", static_cast<int>(dtype));
}

KeyBytes KvFormat::bytes() const {
  const int64_t total = kv_row_bytes(dtype, width, rope_dim);
  const int64_t scales = dtype == KvDtype::fp8_ds_v4 ? v4().exponent_bytes() : 0;
  return {total - scales, scales};
}

void encode_kv_row(const KvFormat& format, const float* values, std::byte* row, std::byte* scales) {
  const int64_t width = format.width;
  switch (format.dtype) {
    case KvDtype::fp32: std::memcpy(row, values, width * sizeof(float)); break;
    case KvDtype::bf16:
      for (int64_t i = 0; i < width; ++i) write_unaligned(row, i, to_bf16(values[i]));
      break;
    case KvDtype::fp8:
      for (int64_t i = 0; i < width; ++i) write_unaligned(row, i, to_e4m3(values[i]));
      break;
    case KvDtype::fp8_ds_mla: encode_mla_row(format, values, row); break;
    case KvDtype::fp8_ds_v4: encode_v4_row(format, values, row, scales); break;
  }
}

float kv_row_value(const KvFormat& format, const std::byte* row, const std::byte* scales, int64_t index) {
  switch (format.dtype) {
    case KvDtype::bf16: return from_bf16(read_unaligned<uint16_t>(row, index));
    case KvDtype::fp8: return kE4m3Values[read_unaligned<uint8_t>(row, index)];
    case KvDtype::fp8_ds_mla: return mla_row_value(format.mla(), row, index);
    case KvDtype::fp8_ds_v4: return v4_row_value(format.v4(), row, scales, index);
    case KvDtype::fp32: break;
  }
  return read_unaligned<float>(row, index);
}

}  // namespace fulmen
