#pragma once

// Attention of a few heads over their own selection of bf16 rows. Too few queries share a key to repay transposing it,
// so a logit is a dot product along the row, and both products read the cache in place.

#include "kernels/simd/softmax.h"

namespace fulmen::FULMEN_PATH {

/// The bf16 in one vector.
inline constexpr int64_t kVectorElements = int64_t{2} * kLanes;

template <class Vector, std::size_t... Index>
FULMEN_INLINE void interleave(Vector a, Vector b, Vector (&pairs)[2], std::index_sequence<Index...> /*lanes*/) {
  constexpr std::size_t kCount = sizeof...(Index);
  pairs[0] = __builtin_shufflevector(a, b, (Index / 2 + Index % 2 * kCount)...);
  pairs[1] = __builtin_shufflevector(a, b, (Index / 2 + Index % 2 * kCount + kCount / 2)...);
}

/// Products in float32. A vector of bf16 widens into its even elements and its odd ones, which needs no shuffle.
struct WidenedProducts {
  using Dot = PairedBf16Dot;
  static constexpr int kKeysInStep = 1;

  /// Lays the queries out as the keys will be read.
  static const float* queries(const AttentionState& state) {
    for (int64_t first = 0; first < int64_t{state.count} * state.key_dim; first += kVectorElements) {
      FULMEN_UNROLL for (int64_t i = 0; i < kVectorElements; ++i) {
        state.panel[first + i / 2 + i % 2 * kLanes] = state.queries[first + i];
      }
    }
    return state.panel;
  }
  FULMEN_INLINE static F32x4 scaled(F32x4 dots, const AttentionState& /*state*/) { return dots; }
  FULMEN_INLINE static void pack_weights(float* /*weights*/, int64_t /*count*/) {}
  FULMEN_INLINE static F32 read_values(const std::byte* const* rows, int64_t offset, int part) {
    return Dot::read(reinterpret_cast<const float*>(rows[0] + offset), part);
  }
  FULMEN_INLINE static void put_in_order(F32 (&sums)[2]) {
    interleave(sums[0], sums[1], sums, std::make_index_sequence<kLanes>());
  }
};

template <class Products>
struct GatheredHeads {
  using Dot = typename Products::Dot;
  using Word = typename Dot::Word;
  using Vector = typename Dot::Vector;
  static constexpr bool kHasManyRegisters = kTileRows * kTileVectors >= 24;

  const AttentionState& state;
  const GatheredRows& rows;
  const Word* queries;

  /// dots[h][first + k] gets the lanes of head h's dot product with keys[first + k].
  template <int Heads, int Keys>
  FULMEN_INLINE static void find_dots(F32 (&dots)[Heads][4], int first, const std::byte* const* keys, const Word* heads,
                                      int64_t dim, int64_t key_to_value) {
    const int64_t words = dim / 2 * Dot::kParts;
    constexpr int64_t kStepsInLine = kCacheLine / kVectorBytes * Dot::kParts;
    F32 sums[Heads][Keys];
    clear_tile(sums);
    for (int64_t start = 0; start < dim; start += kNarrowAttentionStep) {
      asm volatile("" : "+r"(heads));  // or GCC keeps a copy of the queries on the stack
      FULMEN_UNROLL for (int64_t step = 0; step < kNarrowAttentionStep / kVectorElements * Dot::kParts; ++step) {
        Vector held[Keys];
        FULMEN_UNROLL for (int k = 0; k < Keys; ++k) {
          const int64_t offset = 2 * start + step / Dot::kParts * kVectorBytes;
          // A later key into L1 and this value into L2, a line at a time since a burst stalls.
          if (step % kStepsInLine == 0) __builtin_prefetch(keys[kGatheredAhead + first + k] + offset);
          if (step % kStepsInLine == kStepsInLine / 2)
            __builtin_prefetch(keys[first + k] + key_to_value + offset / kCacheLine * kCacheLine, 0, 2);
          held[k] = Dot::read(reinterpret_cast<const Word*>(keys[first + k] + offset), step % Dot::kParts);
        }
        FULMEN_UNROLL for (int64_t h = 0; h < Heads; ++h) {
          auto query = load<Vector>(heads + h * words + start / 2 * Dot::kParts + step * kLanes);
          hide_value(query);
          FULMEN_UNROLL for (int k = 0; k < Keys; ++k) sums[h][k] = Dot::add(sums[h][k], held[k], query);
        }
      }
    }
    FULMEN_UNROLL for (int h = 0; h < Heads; ++h) {
      FULMEN_UNROLL for (int k = 0; k < Keys; ++k) dots[h][first + k] = sums[h][k];
    }
  }

  /// A Dim of zero leaves the length of a key to the state.
  template <int Heads, int Dim>
  [[gnu::noinline]] void find_logits(int64_t head, float* logits) const {
    constexpr int kKeys = kHasManyRegisters || Heads <= 2 ? 4 : 2;
    const int64_t dim = Dim > 0 ? Dim : state.key_dim;
    const Word* heads = queries + head * (dim / 2 * Dot::kParts);
    const int64_t key_to_value = rows.key_to_value;
    for (int64_t key = 0, count = rows.count; key < count; key += 4) {
      const std::byte* const* keys = &rows.keys[key];
      F32 dots[Heads][4];
      FULMEN_UNROLL for (int k = 0; k < 4; k += kKeys) find_dots<Heads, kKeys>(dots, k, keys, heads, dim, key_to_value);
      FULMEN_UNROLL for (int64_t h = 0; h < Heads; ++h) {
        const F32x4 sums = sum_each(dots[h][0], dots[h][1], dots[h][2], dots[h][3]);
        store(logits + h * kGatheredKeys + key, Products::scaled(sums, state));
      }
    }
  }

  /// Adds Vectors vectors of every value, from element `first`.
  template <int Heads, int Vectors>
  [[gnu::noinline]] void add_strip(int64_t head, const Word* weights, int64_t first) const {
    const int64_t offset = rows.key_to_value + 2 * first;
    F32 sums[Heads][2 * Vectors];
    clear_tile(sums);
    const std::byte* const* keys = rows.keys.data();
    FULMEN_PRAGMA(GCC unroll 4)
    for (const auto* end = keys + rows.count; keys < end; keys += Products::kKeysInStep, ++weights) {
      FULMEN_UNROLL for (int k = 0; k < Products::kKeysInStep; ++k) {
        FULMEN_UNROLL for (int64_t line = 0; line < int64_t{Vectors} * kVectorBytes; line += kCacheLine) {
          __builtin_prefetch(keys[kGatheredAhead + k] + offset + line);
        }
      }
      FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) {
        Vector parts[2];
        FULMEN_UNROLL for (int part = 0; part < 2; ++part) {
          parts[part] = Products::read_values(keys, offset + v * kVectorBytes, part);
          hide_value(parts[part]);
        }
        if constexpr (!kHasManyRegisters) asm volatile("" : "+r"(weights));  // holding them all would spill a sum
        FULMEN_UNROLL for (int64_t h = 0; h < Heads; ++h) {
          const auto weight = splat<Vector>(load<Word>(weights + h * kGatheredKeys));
          FULMEN_UNROLL for (int part = 0; part < 2; ++part) {
            sums[h][2 * v + part] = Dot::add(sums[h][2 * v + part], parts[part], weight);
          }
        }
      }
    }
    FULMEN_UNROLL for (int64_t h = 0; h < Heads; ++h) {
      FULMEN_UNROLL for (int64_t v = 0; v < Vectors; ++v) {
        F32 pair[2] = {sums[h][2 * v], sums[h][2 * v + 1]};
        Products::put_in_order(pair);
        float* target = state.sums + (head + h) * state.value_stride + first + v * kVectorElements;
        store(target, load<F32>(target) + pair[0]);
        store(target + kLanes, load<F32>(target + kLanes) + pair[1]);
      }
    }
  }

  template <int Heads>
  void tile(int64_t head) const {
    alignas(kCacheLine) float weights[Heads * kGatheredKeys];
    if (state.key_dim == kNarrowAttentionStep) {
      find_logits<Heads, kNarrowAttentionStep>(head, weights);
    } else {
      find_logits<Heads, 0>(head, weights);
    }
    const int padded = static_cast<int>(round_up(rows.count, kAttentionKeys));
    for (int64_t h = 0; h < Heads; ++h) {
      update_softmax(state, head + h, weights + h * kGatheredKeys, rows.count, padded);
      Products::pack_weights(weights + h * kGatheredKeys, padded);
    }
    constexpr int kVectors = kHasManyRegisters || Heads < 4 ? 2 : 1;
    for (int64_t first = 0; first < state.value_dim; first += kVectors * kVectorElements) {
      add_strip<Heads, kVectors>(head, reinterpret_cast<const Word*>(weights), first);
    }
  }
};

template <class Products>
void attend_gathered(AttentionState& state, const GatheredRows& rows) {
  for (int key = 0; key < kGatheredAhead; ++key) prefetch_row(rows.keys[key], int64_t{2} * state.key_dim);
  const GatheredHeads<Products> heads = {state, rows, Products::queries(state)};
  for_each_tile<4>(heads, 0, state.count);
}

}  // namespace fulmen::FULMEN_PATH
