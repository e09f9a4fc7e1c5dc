#pragma once

// Everything about a batch that kernels read, in one block that is uploaded once a step.

#include <compare>
#include <span>
#include <vector>

#include "family/description.h"
#include "formulas/window.h"
#include "model/batch.h"

namespace fulmen {

/// All that the host's side of a forward pass knows of its batch. A smaller batch is padded with empty rows.
struct StepShape {
  int64_t rows = 0;
  int64_t requests = 0;
  int64_t table_width = 0;
  int64_t longest = 0;  ///< rows of one request
  int64_t state_copies = 0;

  static StepShape of(const Batch& batch);
  auto operator<=>(const StepShape&) const = default;  // NOLINT(modernize-use-nullptr): the 0 is the compiler's own
};

/// Where a pass's rows write in a paged cache, and how much of it each one sees.
struct CacheIndices {
  const int32_t* lengths;
  std::span<const int64_t> slots;  ///< of the rows or entries that it writes; -1 for padding
  PageTable table;
};

/// The batch, seen by a cache that keeps one entry for each `ratio` tokens. An entry lives in its last token's page.
struct EntryInputs {
  int64_t ratio;
  int64_t count;           ///< the most entries that the batch can complete
  int32_t* lengths;        ///< [rows], in entries
  int32_t* phases;         ///< [rows]: each token's place in its group
  ClosedEntry* closed;     ///< [count]
  int64_t* slots;          ///< [count]
  int32_t* first_lengths;  ///< [count], of each group's first token, whose position the entry takes
  int64_t table_width;     ///< 0 where all pages hold equal numbers of entries, so that the pages' own table serves
  int32_t* table;          ///< [requests, table_width]: each entry's slot
};

/// For each row its own number, or -1, as CopyRows takes them.
struct ChoiceMasks {
  int32_t* replayed;
  int32_t* captured;
};

struct StepInputs {
  /// Lays the arrays out in `block`. With none, it only finds `bytes`.
  StepInputs(const ModelDescription& model, int64_t page_size, const StepShape& shape, std::byte* block);

  /// In the host's memory. The masks name no row.
  void fill(const Batch& batch) const;

  [[nodiscard]] CacheIndices of_tokens() const;
  [[nodiscard]] CacheIndices of_entries(int64_t ratio) const;
  [[nodiscard]] const EntryInputs& entries_of(int64_t ratio) const;

  StepShape shape;
  int64_t page_size;
  std::byte* block;
  int64_t bytes = 0;
  int64_t* nan_scores;  ///< a count, which starts at 0
  // For each row.
  int32_t* tokens;
  int32_t* lengths;  ///< its position plus one, or 0 for padding
  int64_t* slots;
  int32_t* row_request;
  ChoiceMasks selections;
  ChoiceMasks experts;
  int32_t* logit_rows;
  int32_t* pages;                      ///< [requests, table_width]
  int32_t* first_positions = nullptr;  ///< for a draft layer: 0 for a row at position 0, and -1 for any other
  // Only where the model keeps state for each request.
  int64_t* row_numbers = nullptr;
  RequestRows* requests = nullptr;
  int32_t* request_slots = nullptr;
  RingWrite* ring_copies = nullptr;  ///< [state_copies]
  RingWrite* ring_moves = nullptr;   ///< [requests]
  std::vector<EntryInputs> entries;

 private:
  void fill_state(const Batch& batch) const;
  void fill_entries(const Batch& batch, const EntryInputs& own) const;
};

}  // namespace fulmen
