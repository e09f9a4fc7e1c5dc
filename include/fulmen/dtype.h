#pragma once

#include <cstdint>
#include <string_view>

namespace fulmen {

/// How the indexer stores a key. docs/formats.md gives the bytes.
enum class KeyDtype : std::uint8_t { fp32, bf16, fp8, mxfp4, nvfp4, fp8_unscaled, int8 };

/// How the attention cache stores a row.
enum class KvDtype : std::uint8_t { fp32, bf16, fp8, fp8_ds_mla, fp8_ds_v4 };

KeyDtype parse_key_dtype(std::string_view text);
KvDtype parse_kv_dtype(std::string_view text);
std::string_view name_of(KeyDtype dtype);
std::string_view name_of(KvDtype dtype);

/// The size of one key. A page holds all its keys' values, then all their scales.
struct KeyBytes {
  std::int64_t values;
  std::int64_t scales;

  [[nodiscard]] std::int64_t total() const { return values + scales; }
};

inline constexpr std::int64_t kMaxDim = 16384;

/// `dim` is a multiple of 32, up to kMaxDim.
KeyBytes key_bytes(KeyDtype dtype, std::int64_t dim);
/// All that a row takes of its page, scales included. `rope_dim` is as in KvCacheView.
std::int64_t kv_row_bytes(KvDtype dtype, std::int64_t width, std::int64_t rope_dim = 0);

}  // namespace fulmen
