#include "fulmen/engine.h"

#include <map>

#include "engine/choice_recorder.h"
#include "engine/scheduler.h"
#include "engine/setup.h"

namespace fulmen {
namespace {

/// Rows whose logits exist at once.
constexpr int64_t kLogitRows = 96;

/// Held while the sequences are in use, so that a poll cannot free one under a pass.
class Busy {
 public:
  explicit Busy(bool& flag) : flag_(flag) {
    if (flag_) fail("the engine is in the middle of a step, so its poll may neither step nor release a request");
    flag_ = true;
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

class Engine::State {
 public:
  State(const std::filesystem::path& folder, const EngineSettings& settings)
      : setup_(folder, settings),
        context_(setup_.threads),
        info_(setup_.info(context_)),
        checkpoint_(folder, setup_.model->fp8_blocks),
        model_(setup_.family.load(*setup_.model, checkpoint_)),
        cache_(setup_.layout, setup_.pages, setup_.page_size),
        scheduler_(setup_.pages, setup_.page_size, setup_.chunk_rows) {}

  RequestId submit(Request&& request) {
    scheduler_.add(sequences_.try_emplace(next_id_, std::move(request), setup_).first->second);
    return next_id_++;
  }

  bool step(const std::function<void()>& poll) {
    const Busy busy(busy_);
    const std::vector<Piece> pieces = scheduler_.next_pieces();
    if (pieces.empty()) return false;
    const Batch batch = scheduler_.make_batch(pieces);
    ChoiceRecorder recorder(*setup_.model, pieces, poll);
    const Workspace::Scope scope(workspace_);
    Pass pass = {context_, workspace_, cache_, batch, recorder, setup_.precision};
    const Rows hidden = model_->forward(pass);
    nan_scores_ += pass.nan_scores;
    for (int64_t first = 0; first < batch.rows();) first = advance_rows(pass, pieces, hidden, first);
    return true;
  }

  Sequence& find(RequestId id) {
    const auto found = sequences_.find(id);
    if (found == sequences_.end()) fail("there is no request ", id, "; it was released, or never submitted");
    return found->second;
  }

  Output release(RequestId id) {
    const Busy busy(busy_);
    Sequence& sequence = find(id);
    scheduler_.remove(sequence);
    Output output = sequence.take_output();
    sequences_.erase(id);
    return output;
  }

  [[nodiscard]] const EngineInfo& info() const { return info_; }
  [[nodiscard]] EngineStats stats() const {
    return {nan_scores_, scheduler_.pool().available(), scheduler_.pool().total()};
  }

 private:
  /// Hands rows from `first` on to their sequences until kLogitRows of them have needed logits. Returns the next row.
  int64_t advance_rows(const Pass& pass, const std::vector<Piece>& pieces, const Rows& hidden, int64_t first) {
    const Workspace::Scope scope(workspace_);
    const Batch& batch = pass.batch;
    const auto sequence_of = [&](int64_t row) -> Sequence& { return *pieces[batch.row_request[row]].sequence; };
    const auto needs_logits = [&](int64_t row) { return sequence_of(row).needs_logits(batch.lengths[row] - 1); };
    const Rows gathered = workspace_.rows(kLogitRows, hidden.width);
    int64_t count = 0;
    int64_t end = first;
    for (; end < batch.rows() && count < kLogitRows; ++end) {
      if (needs_logits(end)) std::copy_n(hidden[end].data(), hidden.width, gathered[count++].data());
    }
    const Rows logits = workspace_.rows(count, info_.vocab_size);
    if (count > 0) model_->predict(pass, gathered.rows(0, count), logits);
    for (int64_t row = first, used = 0; row < end; ++row) {
      Sequence& sequence = sequence_of(row);
      sequence.advance(needs_logits(row) ? logits[used++] : std::span<float>());
      if (sequence.finished()) scheduler_.remove(sequence);
    }
    return end;
  }

  Setup setup_;
  Context context_;
  EngineInfo info_;
  Checkpoint checkpoint_;
  std::unique_ptr<Model> model_;
  PagedCache cache_;
  Scheduler scheduler_;
  Workspace workspace_;
  std::map<RequestId, Sequence> sequences_;
  RequestId next_id_ = 0;
  int64_t nan_scores_ = 0;
  bool busy_ = false;
};

Engine::Engine(const std::filesystem::path& folder, const EngineSettings& settings)
    : state_(std::make_unique<State>(folder, settings)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

Engine::RequestId Engine::submit(Request request) { return state_->submit(std::move(request)); }
bool Engine::step(const std::function<void()>& poll) { return state_->step(poll); }
const Output& Engine::output(RequestId id) const { return state_->find(id).output; }
Output Engine::release(RequestId id) { return state_->release(id); }
const EngineInfo& Engine::info() const { return state_->info(); }
EngineStats Engine::stats() const { return state_->stats(); }

Output Engine::generate(Request request) {
  const RequestId id = submit(std::move(request));
  try {
    while (output(id).finish == Finish::running) step();
  } catch (...) {
    release(id);
    throw;
  }
  return release(id);
}

}  // namespace fulmen
