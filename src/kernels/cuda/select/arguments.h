#pragma once

// What the host passes to the indexer's kernels. A pass is two of them: a screen gives some rows' fast scores with a
// bound on their error, and SelectTopK turns those into the exact selection. docs/architecture.md has the bounds.

#include "kernels/cuda/arguments.h"

namespace fulmen::cuda {

/// The dimensions that share an fp8 or int8 scale, and that four lanes hold.
inline constexpr int kChunk = 128;
/// The units that share a bound on their keys' norms.
inline constexpr int kSubtile = 16;
/// The scores that a warp of SelectTopK reads at once. A score row's scores in scratch are whole stretches.
inline constexpr int kStretch = 1024;
inline constexpr int kPassRows = 1024;

/// How keys enter the tensor cores: as pairs of bf16, as pairs of float16 ("halves"), or as int8.
enum class Operands : uint8_t { fp8_pairs, fp4_pairs, bf16_pairs, fp8_halves, nvfp4_halves, int8_bytes, mxfp4_bytes };

constexpr bool are_bytes(Operands operands) { return operands >= Operands::int8_bytes; }

// A fast score's error, over the sum of |weight| * |query| * |key|.

constexpr float in_ulps(int count) { return static_cast<float>(count) * 0x1p-23F; }
constexpr float bytes_error(int heads) { return in_ulps(4 + (heads + 7) / 8); }
constexpr float halves_error(int heads) { return in_ulps(42) + bytes_error(heads); }
constexpr float pairs_error(int heads, int dim) { return in_ulps(166 + (dim - 1) / kChunk) + bytes_error(heads); }

/// A call's inputs. A score row is one selection: a row, or one head of a row under the block scorer.
struct Scorer {
  Keys keys;
  RowSpans rows;
  const float* queries;  ///< null: they are quantised, as in SelectParams
  RowAddress quantised;
  const float* weights;
  double* exact;  ///< scratch, [blocks, dim, heads / groups]: the query that each block scores by the definition
  int64_t row_count;
  int32_t heads;
  int32_t groups;  ///< score rows in a row
  int32_t keep_first;
  int32_t keep_last;
  bool by_blocks;
  bool aligned;  ///< the values of keys and queries lie on multiples of 16 bytes, and their float scales of 4
};

/// Where the scores themselves go.
struct ScoreMatrix {
  void* data;  ///< [rows, groups, columns]
  int64_t columns;
  bool bf16;
  bool from_start;
};

/// The units that a pass looks at. Only a row that could outgrow the scratch needs more than one.
struct Window {
  int32_t first;
  int32_t end;
};

struct PassRows {
  int32_t first;
  int32_t count;
};

/// Where a screen left one row's scores.
struct alignas(16) RowScores {
  int32_t origin;     ///< the unit of each score row's first score
  int32_t stretches;  ///< of each score row
  int32_t scores;     ///< in stretches from the start of the scratch
  int32_t norms;      ///< likewise; rows that share their keys share these
};

/// What a screen leaves for SelectTopK. A fast score is within its score row's size times its subtile's norm of the
/// defined one. Where either is NaN, or the score is, nothing is known.
struct Screened {
  PassRows* rows;     ///< null for SelectTopK: all of the call's
  RowScores* places;  ///< [rows]
  float* sizes;       ///< [rows, groups]
  float* scores;      ///< [stretches, kStretch]
  uint16_t* norms;    ///< [stretches, kStretch / kSubtile], in bf16, times the screen's error
};

/// A screen takes as many rows as their real lengths let it fit in the scratch.
struct Screening {
  Scorer scorer;
  Window window;
  Screened out;
  ScoreMatrix logits;       ///< if given, scores go here and not to `out`
  const PassRows* earlier;  ///< the pass that this one follows; null: it starts at `first_row`
  int32_t first_row;
  int32_t least_rows;   ///< these fit whatever their lengths
  int32_t most_rows;    ///< up to kPassRows
  int32_t stretches;    ///< that the scratch holds
  int32_t bundle_rows;  ///< the most rows that share one read of their keys, up to 32
};

/// The shared memory that a screen keeps queries in, on any GPU.
inline constexpr int kQueryBytes = 64 * 1024;
/// What a screen needs in all, given that.
constexpr int screen_shared_bytes(int query_bytes) { return query_bytes + query_bytes / 8 + 21 * 1024; }

/// For aligned keys of one chunk.
template <Operands Form>
struct Screen : Screening {
  using Shape = Block<256, screen_shared_bytes(kQueryBytes)>;
};

/// For all other keys but fp32.
struct IndexerScreenWide : Screening {
  using Shape = Block<384, screen_shared_bytes(kQueryBytes)>;
};

/// For MiniMax M3's scorer.
struct IndexerScreenBlocks : Screening {
  using Shape = Block<256, screen_shared_bytes(kQueryBytes)>;
};

/// For what the tensor cores cannot take: the defined scores, rounded.
struct IndexerScreenDefined : Screening {
  using Shape = Block<256, 44 * 1024, 2>;
};

/// For aligned keys of 128 values, in one page or in pages of a multiple of 64. Rows that share keys are `Bundled`.
template <Operands Form, int Heads, bool Bundled>
struct HopperScreen : Screening {
  static constexpr Operands kOperands = Form;
  static constexpr int kHeads = Heads;
  static constexpr bool kBundled = Bundled;
  static constexpr int kQueryBytes = (Bundled ? 128 : 16) * 1024;
  static constexpr int kRows = Bundled ? kQueryBytes / (Heads * kChunk * (are_bytes(Form) ? 1 : 2)) : 1;
  using Shape = Block<Bundled && !are_bytes(Form) ? 384 : 512, screen_shared_bytes(kQueryBytes) + 17 * 1024>;
};

/// The candidates of a score row that SelectTopK's general path keeps, from window to window too.
struct ContestState {
  uint64_t bar;  ///< a later unit must have a larger key
  int32_t count;
};

struct Contests {
  ContestState* states;  ///< [workers]
  uint64_t* keys;        ///< [workers, capacity]
  int32_t* units;        ///< [workers, capacity]
  int32_t capacity;      ///< at least k and two stretches
};

/// What the debug mode counts.
struct Audit {
  int64_t broken_bounds;  ///< rescored scores that lay outside their bounds
  int64_t rescored;
  int64_t rescored_in_order;  ///< those of them that took the slow way
  int64_t second_guesses;     ///< score rows whose first guess was wrong
  int64_t contests;           ///< score rows that took the general path, in each window
  int64_t passes;             ///< that had rows
};

struct SelectTopK {
  using Shape = Block<256, 48 * 1024, 4>;
  static constexpr int kMostCluster = 8;
  Scorer scorer;
  Window window;
  Screened screened;
  const float* scores;  ///< top_k's, in place of `screened`
  int64_t row_stride;
  Contests contests;
  int32_t workers;  ///< the blocks that have a contest and an exact query
  int32_t k;        ///< the units chosen by score
  int32_t* selected;
  int64_t* nan_scores;
  Audit* audit;          ///< null but in the debug mode
  bool on_tensor_cores;  ///< whether the scores were screened there
  bool has_fast_doubles;
};

/// Writes -inf to hidden columns, and the defined score to visible ones.
struct ExactScores {
  using Shape = Block<256, 22 * 1024>;
  static constexpr int kColumns = 2048;
  Scorer scorer;
  ScoreMatrix out;
  bool only_nans;  ///< keeps the numbers that the screen wrote
};

}  // namespace fulmen::cuda
