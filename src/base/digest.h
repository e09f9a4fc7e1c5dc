#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace fulmen {

using Digest = std::array<std::uint8_t, 32>;

/// For names that a user's input must not be able to forge.
Digest sha256(std::string_view bytes);
std::string to_hex(const Digest& digest);

/// XXH64. It tells accidents apart, at the speed of memory.
std::uint64_t fast_hash(std::span<const std::byte> bytes, std::uint64_t seed = 0);

}  // namespace fulmen
