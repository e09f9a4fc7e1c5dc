#include "model/step_inputs.h"

#include <algorithm>
#include <numeric>

namespace fulmen {
namespace {

RequestRows rows_of(const BatchRequest& request) {
  return {static_cast<int32_t>(request.rows.first), static_cast<int32_t>(request.first_position), request.slot};
}

}  // namespace

StepShape StepShape::of(const Batch& batch) {
  StepShape shape = {batch.rows(), std::ssize(batch.requests), batch.table_width};
  for (const BatchRequest& request : batch.requests) {
    shape.longest = std::max(shape.longest, request.rows.count);
    shape.state_copies += std::ssize(request.copies);
  }
  return shape;
}

StepInputs::StepInputs(const ModelDescription& model, int64_t page_size, const StepShape& shape, std::byte* block)
    : shape(shape), page_size(page_size), block(block) {
  const auto take = [&]<class T>(T*& array, int64_t count) {
    array = block == nullptr ? nullptr : reinterpret_cast<T*>(block + bytes);
    bytes += round_up(checked_product("a step's inputs", count, sizeof(T)), 16);
  };
  take(nan_scores, 1);
  take(slots, shape.rows);
  for (int32_t** array : {&tokens, &lengths, &row_request, &selections.replayed, &selections.captured,
                          &experts.replayed, &experts.captured, &logit_rows}) {
    take(*array, shape.rows);
  }
  take(pages, shape.requests * shape.table_width);
  if (model.is_draft) take(first_positions, shape.rows);
  if (model.cache_kind != CacheKind::compressed) return;
  take(row_numbers, shape.rows);
  take(requests, shape.requests);
  take(request_slots, shape.requests);
  take(ring_copies, shape.state_copies);
  take(ring_moves, shape.requests);
  for (const LayerSpec& layer : model.layers) {
    const int64_t ratio = layer.compression;
    if (ratio == 0 || std::ranges::count(entries, ratio, &EntryInputs::ratio) > 0) continue;
    EntryInputs& own = entries.emplace_back(ratio, std::min(shape.rows, shape.rows / ratio + shape.requests));
    take(own.lengths, shape.rows);
    take(own.phases, shape.rows);
    take(own.closed, own.count);
    take(own.slots, own.count);
    take(own.first_lengths, own.count);
    if (page_size % ratio != 0) own.table_width = ceil_div(shape.table_width * page_size, ratio);
    take(own.table, shape.requests * own.table_width);
  }
}

void StepInputs::fill(const Batch& batch) const {
  *nan_scores = 0;
  for (int32_t* array : {tokens, lengths, row_request}) std::fill_n(array, shape.rows, 0);
  for (int32_t* mask : {selections.replayed, selections.captured, experts.replayed, experts.captured}) {
    std::fill_n(mask, shape.rows, -1);
  }
  std::fill_n(slots, shape.rows, -1);
  std::ranges::copy(batch.tokens, tokens);
  std::ranges::copy(batch.logit_rows, logit_rows);
  for (int32_t index = 0; index < std::ssize(batch.requests); ++index) {
    const BatchRequest& request = batch.requests[index];
    const int32_t* own = &batch.pages[index * batch.table_width];
    std::copy_n(own, ceil_div(request.first_position + request.rows.count, page_size),
                pages + index * shape.table_width);
    for (int64_t row = request.rows.first, at = request.first_position; row < request.rows.end(); ++row, ++at) {
      lengths[row] = static_cast<int32_t>(at + 1);
      slots[row] = own[at / page_size] * page_size + at % page_size;
      row_request[row] = index;
    }
  }
  if (first_positions != nullptr)
    std::transform(lengths, lengths + shape.rows, first_positions, [](int32_t length) { return length == 1 ? 0 : -1; });
  if (requests != nullptr) fill_state(batch);
  for (const EntryInputs& own : entries) fill_entries(batch, own);
}

void StepInputs::fill_state(const Batch& batch) const {
  std::iota(row_numbers, row_numbers + shape.rows, 0);
  std::fill_n(request_slots, shape.requests, -1);
  std::fill_n(ring_copies, shape.state_copies, RingWrite{});
  std::fill_n(ring_moves, shape.requests, RingWrite{});
  RingWrite* copy = ring_copies;
  for (std::size_t index = 0; index < batch.requests.size(); ++index) {
    const BatchRequest& request = batch.requests[index];
    const RequestRows rows = requests[index] = rows_of(request);
    if (rows.first_position > 0) request_slots[index] = request.slot;
    for (const auto [length, slot] : request.copies) *copy++ = {rows, slot, 0, static_cast<int32_t>(length)};
    ring_moves[index] = {rows, request.slot, rows.first_position, lengths[request.rows.end() - 1]};
  }
}

void StepInputs::fill_entries(const Batch& batch, const EntryInputs& own) const {
  const int64_t ratio = own.ratio;
  const auto slot_of = [&](int64_t request, int64_t entry) {
    const int64_t index = ((entry + 1) * ratio - 1) / page_size;
    return batch.pages[request * batch.table_width + index] * ceil_div(page_size, ratio) + entry -
           index * page_size / ratio;
  };
  std::fill_n(own.closed, own.count, ClosedEntry{});
  std::fill_n(own.slots, own.count, -1);
  std::fill_n(own.first_lengths, own.count, 1);
  for (int64_t row = 0, closed = 0; row < shape.rows; ++row) {
    own.lengths[row] = static_cast<int32_t>(lengths[row] / ratio);
    own.phases[row] = static_cast<int32_t>((lengths[row] + ratio - 1) % ratio);
    if (lengths[row] == 0 || lengths[row] % ratio != 0) continue;
    own.closed[closed] = {requests[row_request[row]], lengths[row]};
    own.slots[closed] = slot_of(row_request[row], own.lengths[row] - 1);
    own.first_lengths[closed++] = static_cast<int32_t>(lengths[row] - ratio + 1);
  }
  for (int64_t request = 0; own.table_width > 0 && request < std::ssize(batch.requests); ++request) {
    for (int64_t entry = 0; entry < own.lengths[batch.requests[request].rows.end() - 1]; ++entry) {
      own.table[request * own.table_width + entry] = static_cast<int32_t>(slot_of(request, entry));
    }
  }
}

CacheIndices StepInputs::of_tokens() const {
  // Kernels are faster when they know that no two rows share their keys.
  return {lengths,
          {slots, static_cast<std::size_t>(shape.rows)},
          {pages, shape.requests, shape.table_width, shape.longest == 1 ? nullptr : row_request}};
}

CacheIndices StepInputs::of_entries(int64_t ratio) const {
  const EntryInputs& own = entries_of(ratio);
  PageTable table = of_tokens().table;
  if (own.table_width > 0) table = {own.table, table.requests, own.table_width, table.row_request};
  return {own.lengths, {own.slots, static_cast<std::size_t>(own.count)}, table};
}

const EntryInputs& StepInputs::entries_of(int64_t ratio) const {
  return *std::ranges::find(entries, ratio, &EntryInputs::ratio);
}

}  // namespace fulmen
