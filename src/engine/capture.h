#pragma once

#include <optional>

#include "engine/setup.h"
#include "fulmen/request.h"
#include "fulmen/trace.h"

namespace fulmen {

/// One token's choices in all layers. A part that is not captured is empty.
struct RowChoices {
  std::span<const int32_t> selections;
  std::span<const int32_t> experts;
};

/// One request's choices, compressed as they are made. A block is a cache page's rows, so cached pages share them.
class Capture {
 public:
  using Block = std::shared_ptr<const TraceBlock>;

  /// Checks the request's fields, and returns nothing if it wants no capture. The request and the setup must outlive
  /// the result.
  static std::optional<Capture> for_request(const Request& request, const Setup& setup, int64_t prompt_tokens,
                                            int64_t most_rows);

  /// The most memory that it holds with all rows before `end`.
  [[nodiscard]] int64_t bytes_until(int64_t end) const;
  /// What the scheduler has set aside for it.
  [[nodiscard]] int64_t reserved_bytes() const { return reserved_bytes_; }
  [[nodiscard]] bool has_reserved(int64_t end) const { return end <= reserved_end_; }
  void reserve(int64_t end);
  /// Gives up its rows and its reservation. They come again when the request's tokens run again.
  void clear();
  /// Whether any row of its page number `index` is wanted.
  [[nodiscard]] bool wants(int64_t index) const { return index >= first_page_ && index * page_size() < end_row_; }
  /// Null unless all rows of that page are here.
  [[nodiscard]] Block block(int64_t index) const;
  /// Takes a cached page's rows, in place of its own or as the next ones.
  void share(int64_t index, const Block& block);
  /// Ignores a row that is not wanted, or that it has from before a preemption.
  void record(int64_t row, const RowChoices& choices);

  /// Hands over the rows before `end`, in the form that was asked for.
  void finish(int64_t end, std::vector<int32_t> tokens, Output& output);

 private:
  Capture(const Request& request, const Setup& setup, int64_t most_rows);

  [[nodiscard]] int64_t page_size() const { return setup_->run.format.page_size; }
  void drop_rows_from(int64_t end);
  void check_layers() const;
  void check_memory() const;
  [[nodiscard]] int64_t raw_bytes() const;

  const Request* request_;
  const Setup* setup_;
  bool wants_selections_;
  bool wants_experts_;
  int64_t first_row_;
  int64_t end_row_;
  int64_t first_page_;
  int64_t most_bytes_;
  int64_t reserved_end_ = 0;
  int64_t reserved_bytes_ = 0;
  TraceBlocks blocks_;
  std::optional<TraceEncoder> encoder_;
};

}  // namespace fulmen
