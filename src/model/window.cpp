#include "model/window.h"

#include "model/attend.h"

namespace fulmen {

void save_rings(const Pass& pass, const Rings& rings, const void* fresh) {
  const StepInputs& inputs = pass.inputs;
  const History history = {rings, static_cast<const std::byte*>(fresh)};
  pass.backend.run(SaveRings{history, inputs.ring_copies, inputs.shape.state_copies, rings.rows});
  pass.backend.run(
      SaveRings{history, inputs.ring_moves, inputs.shape.requests, std::min(inputs.shape.longest, rings.rows)});
}

void attend_window(const Pass& pass, int64_t layer, const Tensor& keys, AttentionParams params) {
  const Temporaries scope(pass);
  const StepInputs& inputs = pass.inputs;
  const Rings& rings = pass.cache.window(layer);
  // One call over one array keeps the order of summation the same wherever a chunk ends. The array holds this pass's
  // rows, then each request's ring.
  const int64_t size = pass.rows() + inputs.shape.requests * rings.rows;
  const int64_t ring_bytes = rings.rows * rings.row_bytes;
  auto* rows = pass.workspace.array<std::byte>(size * rings.row_bytes);
  params.cache = pass.cache.kv(layer);
  params.cache.pages = {rows, size, 1, rings.row_bytes};
  store_kv(pass, params.cache, {inputs.row_numbers, static_cast<std::size_t>(pass.rows())}, keys);
  pass.backend.run(CopyRows{rows + pass.rows() * rings.row_bytes, ring_bytes, rings.data, rings.slot_bytes,
                            inputs.request_slots, inputs.shape.requests, ring_bytes});

  const int64_t width = rings.rows - pass.cache.format().draft_rows;
  const WindowIndices window = {inputs.lengths,
                                inputs.row_request,
                                inputs.requests,
                                pass.rows(),
                                width,
                                pass.workspace.array<int32_t>(pass.rows() * width),
                                pass.workspace.array<int32_t>(pass.rows()),
                                static_cast<int32_t>(size),
                                static_cast<int32_t>(rings.rows - width)};
  pass.backend.run(window);
  params.lengths = window.sizes;
  params.table = {};
  params.selected = window.indices;
  params.k = width;
  pass.backend.attend(params);
  save_rings(pass, rings, rows);
}

}  // namespace fulmen
