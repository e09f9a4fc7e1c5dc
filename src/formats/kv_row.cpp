#include "formats/kv_row.h"

#include "base/names.h"
#include "formats/numbers.h"

namespace fulmen {
namespace {

constexpr Names<KvDtype, 4> kNames = {
    {{{"bf16", KvDtype::bf16}, {"fp32", KvDtype::fp32}, {"bfloat16", KvDtype::bf16}, {"float32", KvDtype::fp32}}}};

}  // namespace

KvDtype parse_kv_dtype(std::string_view text) { return kNames.parse("attention cache dtype", text); }
std::string_view name_of(KvDtype dtype) { return kNames.name_of(dtype); }

int64_t kv_row_bytes(KvDtype dtype, int64_t width) {
  return checked_product("a cache row", width, dtype == KvDtype::fp32 ? 4 : 2);
}

void encode_kv_row(KvDtype dtype, const float* values, int64_t width, std::byte* row) {
  if (dtype == KvDtype::fp32) {
    std::memcpy(row, values, width * sizeof(float));
  } else {
    for (int64_t i = 0; i < width; ++i) write_unaligned(row, i, to_bf16(values[i]));
  }
}

float kv_row_value(KvDtype dtype, const std::byte* row, int64_t index) {
  return dtype == KvDtype::fp32 ? read_unaligned<float>(row, index) : from_bf16(read_unaligned<uint16_t>(row, index));
}

}  // namespace fulmen
