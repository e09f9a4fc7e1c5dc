#include "base/digest.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace fulmen {
namespace {

using std::uint32_t;
using std::uint64_t;

/// The standard's constants are the first 32 bits of the fractions of roots of the primes.
template <std::size_t Count>
std::array<uint32_t, Count> root_fractions(double (*root)(double)) {
  std::array<uint32_t, Count> fractions = {};
  int number = 1;
  for (uint32_t& fraction : fractions) {
    for (int divisor = 0; divisor != number;) {
      ++number;
      for (divisor = 2; number % divisor != 0;) ++divisor;
    }
    const double value = root(number);
    fraction = static_cast<uint32_t>((value - std::floor(value)) * 0x1p32);
  }
  return fractions;
}

void compress(std::array<uint32_t, 8>& state, std::string_view block) {
  static const std::array rounds = root_fractions<64>([](double x) { return std::cbrt(x); });
  std::array<uint32_t, 64> words = {};
  for (std::size_t i = 0; i < 64; ++i) words[i / 4] = words[i / 4] << 8 | static_cast<std::uint8_t>(block[i]);
  const auto spread = [](uint32_t x, int a, int b) { return std::rotr(x, a) ^ std::rotr(x, b); };
  for (std::size_t i = 16; i < 64; ++i) {
    const uint32_t far = words[i - 15];
    const uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (spread(far, 7, 18) ^ far >> 3) + words[i - 7] + (spread(near, 17, 19) ^ near >> 10);
  }
  std::array<uint32_t, 8> work = state;
  for (std::size_t i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = work;
    const uint32_t first = h + (spread(e, 6, 11) ^ std::rotr(e, 25)) + ((e & f) ^ (~e & g)) + rounds[i] + words[i];
    const uint32_t second = (spread(a, 2, 13) ^ std::rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    work = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < 8; ++i) state[i] += work[i];
}

constexpr std::array<uint64_t, 5> kPrimes = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                             0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};

uint64_t absorb(uint64_t sum, uint64_t word) { return std::rotl(sum + word * kPrimes[1], 31) * kPrimes[0]; }

template <class Word>
uint64_t take(std::span<const std::byte>& bytes) {
  Word word = 0;
  std::memcpy(&word, bytes.data(), sizeof(Word));
  bytes = bytes.subspan(sizeof(Word));
  return word;
}

}  // namespace

Digest sha256(std::string_view bytes) {
  static const std::array start = root_fractions<8>([](double x) { return std::sqrt(x); });
  std::array<uint32_t, 8> state = start;
  const uint64_t bits = 8 * bytes.size();
  for (; bytes.size() >= 64; bytes.remove_prefix(64)) compress(state, bytes);
  std::string rest = std::string(bytes) + '\x80';
  rest.resize(rest.size() <= 56 ? 56 : 120);
  for (int shift = 56; shift >= 0; shift -= 8) rest += static_cast<char>(bits >> shift);
  for (std::string_view left = rest; !left.empty(); left.remove_prefix(64)) compress(state, left);
  Digest digest = {};
  for (std::size_t i = 0; i < digest.size(); ++i)
    digest[i] = static_cast<std::uint8_t>(state[i / 4] >> (24 - i % 4 * 8));
  return digest;
}

std::string to_hex(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::uint8_t byte : digest) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

uint64_t fast_hash(std::span<const std::byte> bytes, uint64_t seed) {
  const uint64_t size = bytes.size();
  uint64_t hash = seed + kPrimes[4];
  if (size >= 32) {
    std::array<uint64_t, 4> lanes = {seed + kPrimes[0] + kPrimes[1], seed + kPrimes[1], seed, seed - kPrimes[0]};
    while (bytes.size() >= 32) {
      for (uint64_t& lane : lanes) lane = absorb(lane, take<uint64_t>(bytes));
    }
    hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) + std::rotl(lanes[3], 18);
    for (const uint64_t lane : lanes) hash = (hash ^ absorb(0, lane)) * kPrimes[0] + kPrimes[3];
  }
  hash += size;
  while (bytes.size() >= 8) hash = std::rotl(hash ^ absorb(0, take<uint64_t>(bytes)), 27) * kPrimes[0] + kPrimes[3];
  if (bytes.size() >= 4) hash = std::rotl(hash ^ take<uint32_t>(bytes) * kPrimes[0], 23) * kPrimes[1] + kPrimes[2];
  while (!bytes.empty()) hash = std::rotl(hash ^ take<std::uint8_t>(bytes) * kPrimes[4], 11) * kPrimes[0];
  hash = (hash ^ hash >> 33) * kPrimes[1];
  hash = (hash ^ hash >> 29) * kPrimes[2];
  return hash ^ hash >> 32;
}

}  // namespace fulmen
