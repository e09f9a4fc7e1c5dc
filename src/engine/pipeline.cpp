#include "engine/pipeline.h"

#include "engine/agreement.h"

namespace fulmen {
namespace {

/// Writes or reads a pass's header.
void list_fields(auto& wire, auto& work) {
  wire(work.batch.tokens);
  wire(work.batch.pages);
  wire(work.batch.table_width);
  wire.length(work.batch.requests);
  for (auto& request : work.batch.requests) {
    wire(request.rows);
    wire(request.first_position);
    wire(request.slot);
    wire.length(request.copies);
    for (auto& copy : request.copies) {
      wire(copy.length);
      wire(copy.slot);
    }
  }
  wire(work.choices);
  wire(work.batch.logit_rows);
  wire(work.slot_copies);
  wire(work.indexer_chunk_size);
  wire(work.nan_scores);
}

void list_texts(auto& wire, auto& order) {
  wire(order.folder);
  wire(order.checksum);
  wire(order.failure);
}

/// Cuts the next values off a payload, all of whose values have four bytes.
template <class Value>
std::span<Value> take(std::span<std::byte>& payload, std::size_t count) {
  if (count * sizeof(Value) > payload.size()) fail("a message from another rank ends early; this is a fault in fulmen");
  const std::span values(reinterpret_cast<Value*>(payload.data()), count);
  payload = payload.subspan(values.size_bytes());
  return values;
}

void add_choices(const ChoiceRecorder& recorder, int64_t layer, std::vector<std::span<const std::byte>>& parts) {
  for (const std::span<int32_t> part : recorder.carried(layer)) parts.push_back(std::as_bytes(part));
}

void take_choices(const ChoiceRecorder& recorder, int64_t layer, std::span<std::byte>& payload) {
  for (const std::span<int32_t> part : recorder.carried(layer)) {
    std::ranges::copy(take<int32_t>(payload, part.size()), part.begin());
  }
}

}  // namespace

Pipeline::Pipeline(Link& link, Stages& stages, const Resolved& run)
    : link_(link), stages_(stages), stage_(stages.main()), run_(run) {
  link_.reserve(run.scratch.message);
}

void Pipeline::send(std::string_view header, const Parts& parts, const Link::Poll& poll) {
  int64_t bytes = 0;
  for (const auto& part : parts) bytes += std::ssize(part);
  const std::span<std::byte> payload = link_.outbox(bytes, poll);
  std::byte* end = payload.data();
  for (const auto& part : parts) end = std::ranges::copy(part, end).out;
  link_.send((link_.rank() + 1) % link_.size(), header, payload);
}

void Pipeline::hand_on(const ScheduledBatch& work, const ChoiceRecorder& recorder, const Pass& pass,
                       const Link::Poll& poll) {
  const int64_t layer = stage_.layers().end;
  WireWriter header;
  header(Kind::pass);
  list_fields(header, work);
  const Handover handover = stage_.handover(work, pass);
  Parts parts = {std::as_bytes(handover.residual), std::as_bytes(handover.selected)};
  add_choices(recorder, layer, parts);
  send(header.bytes, parts, poll);
}

void Pipeline::send(const Order& order) {
  WireWriter header;
  header(order.kind);
  list_texts(header, order);
  link_.send((link_.rank() + 1) % link_.size(), header.bytes);
}

Pipeline::Order Pipeline::send_round(const Order& order) {
  send(order);
  const std::string bytes = receive({}).header;
  WireReader header(bytes);
  Order back = {};
  header(back.kind);
  list_texts(header, back);
  return back;
}

void Pipeline::update_others(const std::filesystem::path& folder) {
  const std::string failure =
      send_round({Kind::load, folder.string(), sample_checksum(Shards(folder, {})), ""}).failure;
  send_round({failure.empty() ? Kind::use : Kind::discard, "", "", ""});
  if (!failure.empty()) fail(failure);
}

void Pipeline::carry_out(Order& order) {
  if (order.kind == Kind::use) stages_.use(std::move(loaded_));
  loaded_ = {};
  if (order.kind != Kind::load || !order.failure.empty()) return;
  try {
    if (sample_checksum(Shards(order.folder, {})) != order.checksum)
      fail(order.folder, " holds other weights than on rank 0; give every rank the same checkpoint");
    loaded_ = stages_.load(order.folder);
  } catch (const std::exception& error) {
    order.failure = concat(link_.name(link_.rank()), ": ", error.what());
  }
}

void Pipeline::follow_next(const Link::Poll& poll) {
  const auto [bytes, payload] = receive(poll);
  WireReader header(bytes);
  Order order = {};
  header(order.kind);
  if (order.kind == Kind::pass) return run_pass(header, payload, poll);
  list_texts(header, order);
  carry_out(order);
  send(order);
}

void Pipeline::run_pass(WireReader& header, std::span<std::byte> payload, const Link::Poll& poll) {
  ScheduledBatch work;
  list_fields(header, work);
  const int64_t layer = stage_.layers().first;
  const Handover handover = {take<float>(payload, work.batch.rows() * run_.model.residual_width()),
                             take<int32_t>(payload, work.batch.rows() * run_.model.shared_selection_width(layer))};
  ChoiceRecorder recorder = stage_.recorder(work, poll);
  take_choices(recorder, layer, payload);
  for (const SlotCopy copy : work.slot_copies) stage_.copy_slot(copy);
  stage_.run(work, recorder, handover, [&](const Pass& pass) {
    if (stage_.is_last()) {
      send_logits(work, recorder, pass, poll);
    } else {
      hand_on(work, recorder, pass, poll);
    }
  });
}

void Pipeline::send_logits(const ScheduledBatch& work, const ChoiceRecorder& recorder, const Pass& pass,
                           const Link::Poll& poll) {
  WireWriter header;
  header(work.nan_scores);
  Parts parts;
  add_choices(recorder, stage_.layers().end, parts);
  parts.push_back(std::as_bytes(stage_.states(work, pass)));
  stage_.predict(work, pass, [&](std::span<float> logits) {
    parts.push_back(std::as_bytes(logits));
    send(header.bytes, std::exchange(parts, {}), poll);
  });
}

Pipeline::Logits Pipeline::receive_logits(ScheduledBatch& work, const ChoiceRecorder& recorder, bool is_first,
                                          const Link::Poll& poll) {
  auto [header, payload] = receive(poll);
  Logits result;
  if (is_first) {
    WireReader read(header);
    read(work.nan_scores);
    take_choices(recorder, std::ssize(run_.model.layers), payload);
    if (run_.hands_on_states()) result.states = take<float>(payload, work.batch.rows() * run_.model.residual_width());
  }
  result.logits = take<float>(payload, payload.size() / sizeof(float));
  return result;
}

}  // namespace fulmen
