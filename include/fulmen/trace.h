#pragma once

// What each token selected, and the experts it was routed to, stored losslessly. See docs/formats.md.
// A row is named by its position in the request: row t belongs to token t.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fulmen {

/// What a selected index counts.
enum class TraceUnit : std::uint8_t {
  token,  ///< row t sees t + 1 of them
  entry,  ///< a compressed entry; row t sees (t + 1) / unit_size
  block,  ///< row t sees t / unit_size + 1
};

std::string_view name_of(TraceUnit unit);
TraceUnit parse_trace_unit(std::string_view name);

/// A row is selections [layers, groups, k] and experts [expert_layers, experts_per_token]. One part may have 0 layers.
struct TraceShape {
  std::int64_t layers = 0;
  std::int64_t groups = 1;
  std::int64_t k = 0;
  TraceUnit unit = TraceUnit::token;
  std::int64_t unit_size = 1;  ///< tokens in an entry or a block
  std::int64_t expert_layers = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t expert_count = 0;  ///< 0 if unknown

  [[nodiscard]] std::int64_t selection_values() const { return layers * groups * k; }
  [[nodiscard]] std::int64_t expert_values() const { return expert_layers * experts_per_token; }
  /// How many units a causal row can choose from.
  [[nodiscard]] std::int64_t visible(std::int64_t row) const;
  /// Throws unless the shape is valid. The copy has defaults in the fields of an empty part, so that `==` is fair.
  [[nodiscard]] TraceShape checked() const;
  [[nodiscard]] std::string text() const;

  bool operator==(const TraceShape&) const = default;
};

/// An upper bound on what a causal row adds to a block; it never falls as `row` grows. `repeated_layers` of the layers
/// are known to equal the one before. A block takes kTraceBlockOverhead more than its rows.
std::int64_t max_row_bytes(const TraceShape& shape, std::int64_t row, std::int64_t repeated_layers = 0);
inline constexpr std::int64_t kTraceBlockOverhead = 256;

class TraceSource;

/// Consecutive encoded rows: immutable, and decodable without any other block.
class TraceBlock {
 public:
  struct Extent {
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
    std::int64_t selection_bytes = 0;
    std::int64_t expert_bytes = 0;
  };

  /// `bytes` holds the selections' stream, then the experts'.
  TraceBlock(const TraceShape& shape, const Extent& extent, std::string bytes);
  /// A block that stays in its file until it is needed.
  TraceBlock(const TraceShape& shape, const Extent& extent, std::uint32_t checksum,
             std::shared_ptr<const TraceSource> source, std::int64_t offset);

  [[nodiscard]] const TraceShape& shape() const { return shape_; }
  [[nodiscard]] const Extent& extent() const { return extent_; }
  [[nodiscard]] std::int64_t first_row() const { return extent_.first_row; }
  [[nodiscard]] std::int64_t rows() const { return extent_.rows; }
  [[nodiscard]] std::int64_t end_row() const { return extent_.first_row + extent_.rows; }
  [[nodiscard]] std::int64_t encoded_bytes() const { return extent_.selection_bytes + extent_.expert_bytes; }
  [[nodiscard]] std::int64_t memory_bytes() const { return kTraceBlockOverhead + std::ssize(bytes_); }
  [[nodiscard]] std::uint32_t checksum() const { return checksum_; }
  /// The encoded bytes. Those in a file are read into `buffer` and checked.
  [[nodiscard]] std::string_view load(std::string& buffer) const;
  /// Throws an error that names the block's file and rows.
  [[noreturn]] void fail_damaged(std::string_view problem) const;

 private:
  TraceShape shape_;
  Extent extent_;
  std::uint32_t checksum_;
  std::string bytes_;
  std::shared_ptr<const TraceSource> source_;
  std::int64_t offset_ = 0;
};

using TraceBlocks = std::vector<std::shared_ptr<const TraceBlock>>;

/// Encodes rows as they are produced. It keeps one raw row and about 100 * k bytes of scratch.
class TraceEncoder {
 public:
  TraceEncoder(const TraceShape& shape, std::int64_t first_row);
  TraceEncoder(TraceEncoder&&) noexcept;
  TraceEncoder& operator=(TraceEncoder&&) noexcept;
  ~TraceEncoder();

  /// Each list of k selections ascends, with -1 only at its tail. Expert ids keep their order, and -1 means none.
  /// A row that is refused leaves the encoder as it was.
  void append(std::span<const std::int32_t> selections, std::span<const std::int32_t> experts = {});
  /// The rows appended since the last block, of which there must be one at least.
  std::shared_ptr<const TraceBlock> finish_block();

  [[nodiscard]] std::int64_t next_row() const;
  [[nodiscard]] std::int64_t pending_rows() const;
  /// The encoded size of the pending rows.
  [[nodiscard]] std::int64_t pending_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// What a trace carries besides its rows.
struct TraceLabels {
  std::int64_t first_row = 0;
  /// None, or every token from position 0 to the last row at least. The final token of a request has no row.
  std::vector<std::int32_t> token_ids;
  /// The text of a JSON object, or nothing.
  std::string settings;
  /// The layers' original numbers, all different. Left empty, they count from 0.
  std::vector<std::int32_t> layer_ids;
};

/// An immutable run of rows. Copies share everything, and any number of threads may read one.
class Trace {
 public:
  /// The blocks must have this shape and follow each other from `labels.first_row`. There may be none.
  Trace(const TraceShape& shape, TraceBlocks blocks, TraceLabels labels);

  /// Takes each list of k selections as a set: in any order, with -1 anywhere, causal or not.
  static Trace from_arrays(const TraceShape& shape, std::int64_t rows, std::span<const std::int32_t> selections,
                           std::span<const std::int32_t> experts, TraceLabels labels);
  /// Checks every checksum at once. `name` is for errors.
  static Trace from_bytes(std::string bytes, const std::string& name = "the trace");
  /// Reads and checks the index; a block is read and checked when it is used. Replacing the file does no harm.
  static Trace open(const std::filesystem::path& path);
  /// Each turn must start within, or right after, the rows before it, and agree with their tokens and rows.
  static Trace join(std::span<const Trace> turns);

  [[nodiscard]] const TraceShape& shape() const { return data_->shape; }
  [[nodiscard]] const TraceBlocks& blocks() const { return data_->blocks; }
  [[nodiscard]] const TraceLabels& labels() const { return data_->labels; }
  [[nodiscard]] std::int64_t first_row() const { return labels().first_row; }
  [[nodiscard]] std::int64_t end_row() const { return blocks().empty() ? first_row() : blocks().back()->end_row(); }
  [[nodiscard]] std::int64_t rows() const { return end_row() - first_row(); }
  [[nodiscard]] std::span<const std::int32_t> token_ids() const { return labels().token_ids; }

  /// Rows [begin, end), with the tokens up to `end`. Only the two blocks at the edges are encoded again.
  [[nodiscard]] Trace slice(std::int64_t begin, std::int64_t end) const;
  /// The selections of some layers, given by their index in this trace. The experts stay. It encodes every row again.
  [[nodiscard]] Trace select_layers(std::span<const std::int32_t> layers) const;
  [[nodiscard]] Trace without_selections() const;
  [[nodiscard]] Trace without_experts() const;

  /// Rows [begin, end) as [rows, layers, groups, k].
  void decode_selections(std::int64_t begin, std::int64_t end, std::span<std::int32_t> out) const;
  /// Rows [begin, end) as [rows, expert_layers, experts_per_token].
  void decode_experts(std::int64_t begin, std::int64_t end, std::span<std::int32_t> out) const;

  [[nodiscard]] std::int64_t file_bytes() const;
  [[nodiscard]] std::string to_bytes() const;
  /// Replaces the file in one step, or leaves it as it was.
  void save(const std::filesystem::path& path) const;

 private:
  struct Data {
    TraceShape shape;
    TraceBlocks blocks;
    TraceLabels labels;
  };
  std::shared_ptr<const Data> data_;
};

/// Decodes rows for one thread. Going forward decodes each row once; going back restarts the block.
class TraceReader {
 public:
  explicit TraceReader(Trace trace);
  TraceReader(TraceReader&&) noexcept;
  TraceReader& operator=(TraceReader&&) noexcept;
  ~TraceReader();

  /// [layers, groups, k], ascending and then -1. Valid until the next call of this function.
  std::span<const std::int32_t> selections(std::int64_t row);
  /// [expert_layers, experts_per_token]. Valid until the next call of this function.
  std::span<const std::int32_t> experts(std::int64_t row);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fulmen
