#include "engine/capture.h"

#include <algorithm>
#include <set>

#include "base/quantities.h"

namespace fulmen {
namespace {

void check_available(const Request& request, const Resolved& run) {
  if (request.return_indexer_topk && !run.captures_selections) {
    fail("return_indexer_topk is set, but ",
         run.model.selecting_layers() == 0
             ? "this model has no indexer; index_topk would derive one"
             : "the engine does not capture selections; start it with enable_return_indexer_topk "
               "(--enable-return-indexer-topk)");
  }
  if (request.return_routed_experts && !run.captures_experts) {
    fail("return_routed_experts is set, but ", run.model.expert_layers() == 0
                                                   ? "this model has no experts; leave it out"
                                                   : "the engine does not capture experts; start it with "
                                                     "enable_return_routed_experts (--enable-return-routed-experts)");
  }
}

void check_no_idle_field(const Request& request) {
  const auto need = [](bool idle, std::string_view name, std::string_view flag) {
    if (idle) fail(name, " has no effect unless ", flag, " is true; set that too");
  };
  const bool no_selections = !request.return_indexer_topk;
  const bool no_experts = !request.return_routed_experts;
  need(no_selections && request.indexer_topk_start_len > 0, "indexer_topk_start_len", "return_indexer_topk");
  need(no_selections && !request.indexer_topk_layers.empty(), "indexer_topk_layers", "return_indexer_topk");
  need(no_selections && no_experts && request.indexer_topk_end_len, "indexer_topk_end_len", "return_indexer_topk");
  need(no_experts && request.routed_experts_start_len > 0, "routed_experts_start_len", "return_routed_experts");
}

}  // namespace

std::optional<Capture> Capture::for_request(const Request& request, const Setup& setup, int64_t prompt_tokens,
                                            int64_t most_rows) {
  check_available(request, setup.run);
  check_range("indexer_topk_start_len", request.indexer_topk_start_len, 0, prompt_tokens);
  check_range("routed_experts_start_len", request.routed_experts_start_len, 0, prompt_tokens);
  if (request.indexer_topk_end_len) {
    check_range("indexer_topk_end_len", *request.indexer_topk_end_len, request.indexer_topk_start_len, kMaxIndex);
  }
  check_no_idle_field(request);
  Capture capture(request, setup, most_rows);
  if (!capture.wants_selections_ && !capture.wants_experts_) return std::nullopt;
  capture.check_layers();
  capture.check_memory();
  return capture;
}

Capture::Capture(const Request& request, const Setup& setup, int64_t most_rows)
    : request_(&request),
      setup_(&setup),
      wants_selections_(request.return_indexer_topk),
      wants_experts_(request.return_routed_experts),
      first_row_(std::min(wants_selections_ ? request.indexer_topk_start_len : most_rows,
                          wants_experts_ ? request.routed_experts_start_len : most_rows)),
      end_row_(std::min(most_rows, request.indexer_topk_end_len.value_or(most_rows))),
      first_page_(first_row_ / page_size()),
      most_bytes_(setup.run.capture_bytes(first_page_ * page_size(), end_row_)) {}

void Capture::check_layers() const {
  std::set<int32_t> seen;
  for (const int32_t layer : request_->indexer_topk_layers) {
    check_range("an entry of indexer_topk_layers", layer, 0, setup_->run.capture_shape.layers - 1);
    if (!seen.insert(layer).second) fail("indexer_topk_layers names layer ", layer, " twice; name each once");
  }
}

void Capture::check_memory() const {
  const int64_t rows = end_row_ - first_row_;
  if (const int64_t budget = setup_->plan.capture.host_bytes; most_bytes_ > budget) {
    fail("capturing ", rows, " rows may take ", bytes_text(most_bytes_), ", but capture_memory_bytes is ",
         bytes_text(budget),
         "; lower max_new_tokens, ask for fewer rows with indexer_topk_start_len, or raise that setting");
  }
  if (raw_bytes() > setup_->info.max_reply_bytes) {
    fail("the raw selections of ", rows, " rows take ", bytes_text(raw_bytes()),
         ", over a quarter of this machine's memory; ",
         "set compact_capture, ask for fewer rows or layers, or lower max_new_tokens");
  }
}

int64_t Capture::raw_bytes() const {
  if (request_->compact_capture || !wants_selections_) return 0;
  const TraceShape& shape = setup_->run.capture_shape;
  const int64_t layers =
      request_->indexer_topk_layers.empty() ? shape.layers : std::ssize(request_->indexer_topk_layers);
  const int64_t rows = std::max<int64_t>(end_row_ - first_row_, 0);
  return checked_product("the capture", rows, 4 * layers * shape.groups * shape.k);
}

int64_t Capture::bytes_until(int64_t end) const {
  const int64_t bytes = setup_->run.capture_bytes(first_page_ * page_size(), std::min(end, end_row_));
  return std::clamp(bytes, reserved_bytes_, most_bytes_);
}

void Capture::reserve(int64_t end) {
  reserved_bytes_ = bytes_until(end);
  reserved_end_ = end;
}

void Capture::clear() {
  blocks_.clear();
  encoder_.reset();
  reserved_bytes_ = reserved_end_ = 0;
}

Capture::Block Capture::block(int64_t index) const {
  return index >= first_page_ && index - first_page_ < std::ssize(blocks_) ? blocks_[index - first_page_] : nullptr;
}

void Capture::share(int64_t index, const Block& block) {
  if (index - first_page_ < std::ssize(blocks_)) {
    blocks_[index - first_page_] = block;
    return;
  }
  blocks_.push_back(block);
  encoder_.reset();
}

void Capture::record(int64_t row, const RowChoices& choices) {
  const int64_t next = encoder_ ? encoder_->next_row() : (first_page_ + std::ssize(blocks_)) * page_size();
  if (row != next || row >= end_row_) return;
  if (!encoder_) encoder_.emplace(setup_->run.capture_shape, row);
  encoder_->append(choices.selections, choices.experts);
  if ((row + 1) % page_size() == 0) blocks_.push_back(encoder_->finish_block());
}

/// They were accepted in the step that reached a stop string.
void Capture::drop_rows_from(int64_t end) {
  while (!blocks_.empty() && blocks_.back()->first_row() >= end) blocks_.pop_back();
  if (blocks_.empty() || blocks_.back()->end_row() <= end) return;
  const int64_t first = blocks_.back()->first_row();
  TraceReader reader(Trace(setup_->run.capture_shape, {blocks_.back()}, {first}));
  TraceEncoder encoder(setup_->run.capture_shape, first);
  const bool selects = setup_->run.capture_shape.layers > 0;
  for (int64_t row = first; row < end; ++row)
    encoder.append(selects ? reader.selections(row) : std::span<const int32_t>(), reader.experts(row));
  blocks_.back() = encoder.finish_block();
}

void Capture::finish(int64_t end, std::vector<int32_t> tokens, Output& output) {
  if (encoder_ && encoder_->pending_rows() > 0) blocks_.push_back(encoder_->finish_block());
  encoder_.reset();
  end = std::min({end, end_row_, blocks_.empty() ? first_row_ : blocks_.back()->end_row()});
  if (end <= first_row_) blocks_.clear();
  drop_rows_from(end);
  const int64_t first = blocks_.empty() ? end : first_page_ * page_size();
  const SamplingParams& sampling = request_->sampling;
  const std::string seed = sampling.temperature > 0 && sampling.seed ? concat(", \"seed\": ", *sampling.seed) : "";
  const std::string settings =
      concat("{", setup_->trace_settings, ", \"prompt_tokens\": ", output.prompt_tokens, seed, "}");
  Trace trace(setup_->run.capture_shape, std::move(blocks_), {first, std::move(tokens), settings});
  trace = trace.slice(std::min(first_row_, end), end);
  if (!wants_selections_ && trace.shape().layers > 0) trace = trace.without_selections();
  if (wants_selections_ && !request_->indexer_topk_layers.empty())
    trace = trace.select_layers(request_->indexer_topk_layers);

  output.has_indexer_topk = wants_selections_;
  output.has_routed_experts = wants_experts_;
  if (wants_selections_ && !request_->compact_capture) {
    const int64_t begin = std::min(request_->indexer_topk_start_len, end);
    output.choices.indexer_topk.resize((end - begin) * trace.shape().selection_values());
    trace.decode_selections(begin, end, output.choices.indexer_topk);
  }
  if (wants_experts_ && !request_->compact_capture) {
    const int64_t begin = std::min(request_->routed_experts_start_len, end);
    output.choices.routed_experts.resize((end - begin) * trace.shape().expert_values());
    trace.decode_experts(begin, end, output.choices.routed_experts);
  }
  output.trace = std::move(trace);
}

}  // namespace fulmen
