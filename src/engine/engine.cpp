#include "fulmen/engine.h"

#include <algorithm>
#include <cstdio>
#include <list>
#include <map>

#include "base/names.h"
#include "base/quantities.h"
#include "base/thread_pool.h"
#include "engine/agreement.h"
#include "engine/batch.h"
#include "engine/drafter.h"
#include "engine/pipeline.h"
#include "engine/prefix_identity.h"
#include "kernels/cuda/driver.h"

namespace fulmen {
namespace {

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

void print_warning(LogLevel level, const std::string& line) {
  if (level == LogLevel::warning) std::fputs(concat("fulmen: warning: ", line, "\n").c_str(), stderr);
}

using Poll = std::function<void()>;

/// In a handler: tells the other ranks why this one stops, so that they do not wait for it.
void close_for_exception(Ranks& ranks) {
  try {
    throw;
  } catch (const Error& error) {
    ranks.close(error.what());
  } catch (const std::bad_alloc&) {
    ranks.close("it is out of memory");
  } catch (...) {
    ranks.close("it was interrupted");
  }
}

Setup& agreed(Setup& setup, Link* link, const std::filesystem::path& folder) {
  if (link == nullptr) return setup;
  const EngineSettings& settings = setup.given;
  if (link->size() != settings.pipeline_parallel_size) {
    fail("pipeline_parallel_size is ", settings.pipeline_parallel_size, ", but there are ", link->size(),
         " ranks; set it to that");
  }
  agree_with_other_ranks(*link, folder, setup);
  return setup;
}

/// Ranks that share a host take its GPUs in turn, unless they name their own.
EngineSettings with_own_gpu(EngineSettings settings, Link* link) {
  if (link == nullptr) return settings;
  const std::vector<std::string> hosts = link->gather(link->host());
  if (lower_case(settings.device) != "cuda") return settings;
  const auto before = std::count(hosts.begin(), hosts.begin() + link->rank(), link->host());
  settings.device = concat("cuda:", before % std::max(cuda::count_devices(), 1));
  return settings;
}

std::unique_ptr<Drafter> make_drafter(const Setup& setup, Stage* draft) {
  const Speculation& speculation = setup.run.speculation;
  if (speculation.method == DraftMethod::ngram) return make_ngram_drafter(speculation);
  if (draft == nullptr) return nullptr;
  return speculation.method == DraftMethod::mtp ? make_layer_drafter(setup, *draft)
                                                : make_small_model_drafter(setup, *draft);
}

/// A pass, from its start until its sequences have all of its rows.
struct MicroBatch {
  std::vector<ScheduledChunk> chunks;
  ScheduledBatch work;
  int64_t next_row = 0;
  int64_t next_logit_row = 0;  ///< an index of the batch's logit_rows
  int64_t groups_received = 0;
  std::vector<int64_t> taken_rows = {};  ///< of each chunk
  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();

  /// A row's chunk, and its position in that request.
  [[nodiscard]] std::pair<const ScheduledChunk&, int64_t> locate(int64_t row) const {
    const std::vector<BatchRequest>& requests = work.batch.requests;
    const auto own = std::ranges::partition_point(requests, [&](const auto& each) { return each.rows.end() <= row; });
    return {chunks[own - requests.begin()], own->first_position + row - own->rows.first};
  }
};

}  // namespace

class Engine::State {
 public:
  State(const std::filesystem::path& folder, const EngineSettings& settings, EngineOptions options)
      : log_(options.log ? std::move(options.log) : print_warning),
        ranks_(std::move(options.ranks)),
        link_(ranks_ ? &ranks_->claim() : nullptr),
        setup_(folder, with_own_gpu(settings, link_), options.model_name),
        run_(agreed(setup_, link_, folder).run),
        pool_(std::make_shared<ThreadPool>(
            Placement(run_.threads, usable_nodes(options.system_root), Placement::Memory::interleaved,
                      [this](const std::string& line) { log_(LogLevel::warning, line); }))),
        stages_(folder, setup_, rank(), pool_, log_, options.on_quantise),
        stage_(stages_.main()),
        saved_(open_saved_prefixes(setup_, stages_, *pool_, log_)),
        scheduler_(
            {setup_.capacity.blocks, setup_.capacity.slots, run_.format.page_size, run_.chunk_rows, run_.step_rows,
             run_.max_running, setup_.plan.capture.host_bytes, !settings.disable_radix_cache, run_.parallel.pipeline,
             run_.speculation.tokens > 0},
            [this](int32_t from, int32_t to) {
              stages_.copy_slot({from, to});
              if (pipeline_) unsent_copies_.push_back({from, to});
            },
            saved_.get()),
        drafter_(make_drafter(setup_, stages_.draft())),
        policy_(run_.speculation.adaptive) {
    advanced_.reserve(run_.max_running);
    check_weights();
    if (run_.parallel.pipeline > 1) {
      pipeline_ = std::make_unique<Pipeline>(*link_, stages_, run_);
      link_->gather("loaded");
    }
    setup_.write_log(log_, rank());
    if (const std::string line = pool_->describe_placement(); !line.empty()) log_(LogLevel::info, line);
  }

  [[nodiscard]] int rank() const { return link_ != nullptr ? link_->rank() : 0; }

  RequestId submit(std::unique_ptr<Sequence> sequence) {
    if (!sequence->belongs_to(setup_)) fail("the request was checked by another engine; submit it to that one");
    Sequence& added = *sequences_.try_emplace(next_id_, std::move(sequence)).first->second;
    added.id = next_id_;
    try {
      added.output.weight_version = setup_.settings.weight_version;
      scheduler_.add(added);
    } catch (...) {
      sequences_.erase(next_id_);
      throw;
    }
    return next_id_++;
  }

  bool step(const Poll& poll) {
    const Busy busy(busy_);
    advanced_.clear();
    const Placement::Scope placed = pool_->place_caller();
    try {
      return pipeline_ ? step_pipeline(watching_ranks(poll)) : step_alone(poll);
    } catch (...) {
      scheduler_.interrupted();
      throw;
    }
  }

  void follow(const Poll& poll) {
    if (rank() == 0) fail("this is rank 0, which takes the requests; only the other ranks of a pipeline follow");
    const Busy busy(busy_);
    const Placement::Scope placed = pool_->place_caller();
    const Poll watching = watching_ranks(poll);
    try {
      for (;;) pipeline_->follow_next(watching);
    } catch (...) {
      if (link_->ended_in_order()) return;
      close_for_exception(*ranks_);  // the pass in hand is lost, so the job cannot go on
      throw;
    }
  }

  Sequence& find(RequestId id) {
    const auto found = sequences_.find(id);
    if (found == sequences_.end()) fail("there is no request ", id, "; it was released, or never submitted");
    return *found->second;
  }

  Output release(RequestId id, std::optional<int64_t> kept_tokens) {
    const Busy busy(busy_);
    Sequence& sequence = find(id);
    if (kept_tokens) check_range("kept_tokens", *kept_tokens, 1, kMaxIndex);
    const bool was_running = !sequence.finished();
    scheduler_.remove(sequence);
    const auto node = sequences_.extract(id);
    if (was_running) scheduler_.save(sequence, true);
    if (kept_tokens) stats_.generated_tokens -= sequence.keep_only(*kept_tokens);
    return sequence.take_output();
  }

  /// In a pipeline, the other ranks load the `folder`.
  void update_weights(FunctionRef<Stages::Loaded(Stages&)> load, const std::filesystem::path* folder,
                      const std::optional<std::string>& version) {
    if (!run_.updates_weights)
      fail("the engine takes no weight updates; start it with enable_weight_updates (--enable-weight-updates)");
    if (rank() != 0) fail("this is rank ", rank(), ", and only rank 0 takes weight updates");
    if (pipeline_ && folder == nullptr)
      fail("a pipeline takes weights only from a folder that all ranks can read; save them there");
    const Busy busy(busy_);
    advanced_.clear();
    advanced_.reserve(sequences_.size());
    Stages::Loaded loaded = load(stages_);
    const Digest identity = saved_ ? identify(setup_, loaded.main->checkpoint(), saved_->disk(), *pool_) : Digest();
    if (pipeline_) {
      scheduler_.interrupted();
      for (; !micro_batches_.empty(); micro_batches_.pop_front()) receive_batch(micro_batches_.front(), {});
      pipeline_->update_others(*folder);
    }
    scheduler_.drop_all_pages();
    stages_.use(std::move(loaded));
    if (saved_) saved_->set_identity(identity);
    if (version) setup_.settings.weight_version = *version;
    for (const auto& [id, sequence] : sequences_) {
      if (sequence->finished()) continue;
      if (sequence->has_results()) {
        scheduler_.remove(*sequence);
        sequence->abort("weights: they were updated before the reply had ended; send what it has as a new prompt",
                        AbortCause::new_weights);
        advanced_.push_back(id);
      } else {
        sequence->restart();
        sequence->output.weight_version = setup_.settings.weight_version;
      }
    }
  }

  bool flush_cache() { return scheduler_.flush(); }

  void retract() {
    const Busy busy(busy_);
    scheduler_.drop_all_pages();
  }

  void check_weights() const { stages_.check_weights(); }

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] const std::vector<RequestId>& advanced() const { return advanced_; }

  [[nodiscard]] EngineStats stats() const {
    EngineStats stats = stats_;
    scheduler_.report(stats);
    stats.peak_activation_bytes = stage_.peak_activation_bytes();
    stats.graph_steps = stage_.replayed_steps();
    if (link_ != nullptr) {
      stats.pipeline_sent_bytes = link_->traffic().sent;
      stats.pipeline_received_bytes = link_->traffic().received;
    }
    return stats;
  }

  [[nodiscard]] std::vector<Allocation> allocations() const {
    std::vector<Allocation> blocks = stages_.allocations();
    if (drafter_) blocks.push_back({"draft states", drafter_->state_bytes()});
    if (link_ != nullptr) blocks.push_back({"pipeline buffers", link_->buffer_bytes()});
    std::erase_if(blocks, [](const Allocation& block) { return block.bytes == 0; });
    return blocks;
  }

 private:
  [[nodiscard]] Poll watching_ranks(const Poll& poll) const {
    return [this, &poll] {
      link_->check();
      if (poll) poll();
    };
  }

  bool step_alone(const Poll& poll) {
    MicroBatch micro_batch = {scheduler_.next_chunks()};
    if (micro_batch.chunks.empty()) return false;
    start(micro_batch, poll, [&](const ChoiceRecorder& recorder, const Pass& pass) {
      stats_.nan_scores += micro_batch.work.nan_scores;
      if (drafter_) drafter_->keep_states(stage_.states(micro_batch.work, pass));
      stage_.predict(micro_batch.work, pass,
                     [&](std::span<float> logits) { advance_rows(micro_batch, recorder, logits); });
    });
    finish(micro_batch, poll);
    return true;
  }

  /// With no more passes under way than there are ranks, each has a rank to be on, so no send waits for ever.
  bool step_pipeline(const Poll& poll) {
    link_->check();
    for (bool wanted = false; !wanted;) {
      while (std::ssize(micro_batches_) < run_.parallel.pipeline && send_batch(poll)) {
      }
      if (micro_batches_.empty()) return false;
      wanted = std::ranges::any_of(micro_batches_.front().chunks, &ScheduledChunk::is_wanted);
      receive_batch(micro_batches_.front(), poll);
      const MicroBatch received = std::move(micro_batches_.front());
      micro_batches_.pop_front();
      if (wanted) finish(received, poll);
    }
    return true;
  }

  bool send_batch(const Poll& poll) {
    // Its place is made first, as a pass that has left must not be forgotten.
    std::list<MicroBatch> leaving(1, MicroBatch{scheduler_.next_chunks()});
    MicroBatch& micro_batch = leaving.front();
    if (micro_batch.chunks.empty()) return false;
    start(micro_batch, poll, [&](const ChoiceRecorder& recorder, const Pass& pass) {
      micro_batch.work.slot_copies = unsent_copies_;
      pipeline_->hand_on(micro_batch.work, recorder, pass, poll);
    });
    unsent_copies_.clear();
    micro_batches_.splice(micro_batches_.end(), leaving);
    return true;
  }

  /// If this throws, nobody wants the pass any more, but a later call still takes the rest of it off the last rank.
  void receive_batch(MicroBatch& micro_batch, const Poll& poll) {
    const ChoiceRecorder recorder = stage_.recorder(micro_batch.work, poll);
    while (micro_batch.groups_received < Stage::logit_groups(micro_batch.work)) {
      const bool is_first = micro_batch.groups_received == 0;
      const auto [logits, states] = pipeline_->receive_logits(micro_batch.work, recorder, is_first, poll);
      ++micro_batch.groups_received;
      if (is_first) stats_.nan_scores += micro_batch.work.nan_scores;
      if (is_first && drafter_) drafter_->keep_states(states);
      if (std::ranges::any_of(micro_batch.chunks, &ScheduledChunk::is_wanted))
        advance_rows(micro_batch, recorder, logits);
    }
  }

  /// Runs the chunks through this rank's layers.
  void start(MicroBatch& micro_batch, const Poll& poll, FunctionRef<void(const ChoiceRecorder&, const Pass&)> then) {
    const std::optional<int64_t> keys = longest_prefill_keys(micro_batch.chunks, run_.model.indexer);
    const int64_t chunk_size = select_indexer_chunk_size(run_.indexer_max_chunk_size, keys.value_or(0));
    micro_batch.work = make_work(micro_batch.chunks, run_.format.page_size, chunk_size);
    micro_batch.taken_rows.resize(micro_batch.chunks.size());
    if (keys) report_indexer(micro_batch.work, *keys);
    ChoiceRecorder recorder = stage_.recorder(micro_batch.work, poll);
    recorder.read_replays(micro_batch.chunks);
    stage_.run(micro_batch.work, recorder, {}, [&](const Pass& pass) { then(recorder, pass); });
  }

  /// Once its requests have its rows. A draft layer's rows come first, as they are saved with their pages.
  void finish(const MicroBatch& micro_batch, const Poll& poll) {
    if (drafter_) {
      const FinishedPass pass = {micro_batch.chunks, micro_batch.work.batch, micro_batch.taken_rows,
                                 seconds_since(micro_batch.started)};
      speculate(pass, run_.speculation.tokens, *drafter_, policy_, scheduler_, poll);
    }
    for (std::size_t i = 0; i < micro_batch.chunks.size(); ++i) {
      if (Sequence* sequence = micro_batch.chunks[i].sequence; micro_batch.taken_rows[i] > 0)
        scheduler_.save(*sequence, sequence->finished());
    }
  }

  void report_indexer(const ScheduledBatch& work, int64_t keys) {
    const int64_t most_rows = run_.indexer_pass_rows(work.indexer_chunk_size);
    const std::vector<RowRange> passes = indexer_passes(work, most_rows);
    if (passes.empty()) return;
    if (std::exchange(stats_.indexer_chunk_size, work.indexer_chunk_size) != work.indexer_chunk_size) {
      log_(LogLevel::info, concat("indexer chunk size ", work.indexer_chunk_size, " for a context of ",
                                  count_text(keys), " keys; a pass takes up to ", most_rows, " rows"));
    }
    stats_.indexer_pass_rows = std::ranges::max(passes, {}, &RowRange::count).count;
    stats_.indexer_passes = std::ssize(passes);
  }

  /// Hands rows to their sequences, until one needs logits from the next group.
  void advance_rows(MicroBatch& micro_batch, const ChoiceRecorder& recorder, std::span<float> logits) {
    const Batch& batch = micro_batch.work.batch;
    const int64_t vocab_size = run_.model.vocab_size;
    const int64_t count = std::ssize(logits) / vocab_size;
    const auto logit_rows = std::span(batch.logit_rows).subspan(micro_batch.next_logit_row);
    const auto logits_of = [&](int64_t i) { return logits.subspan(i * vocab_size, vocab_size); };
    // What a draft's row draws depends on the rows before it, so those are evaluated in turn, and the others at once.
    const auto comes_first = [](const ScheduledChunk& chunk, int64_t position) {
      return chunk.is_wanted() && (!chunk.decodes || position == chunk.first_position);
    };
    std::vector<int64_t> at_once;
    for (int64_t i = 0; i < count; ++i) {
      const auto [chunk, position] = micro_batch.locate(logit_rows[i]);
      if (!comes_first(chunk, position)) continue;
      chunk.sequence->consult_grammar(position);
      at_once.push_back(i);
    }
    std::vector<RowOutcome> outcomes(count);
    Executor* const idle = at_once.size() == 1 ? pool_.get() : nullptr;  // the pool runs a lone task on this thread
    pool_->run(std::ssize(at_once), [&](int64_t task, int /*worker*/) {
      const auto [chunk, position] = micro_batch.locate(logit_rows[at_once[task]]);
      outcomes[at_once[task]] = chunk.sequence->evaluate(position, logits_of(at_once[task]), idle);
    });
    const int64_t end = count < std::ssize(logit_rows) ? logit_rows[count] : batch.rows();
    micro_batch.next_logit_row += count;
    for (int64_t row = std::exchange(micro_batch.next_row, end), used = 0; row < end; ++row) {
      const int64_t index = used < count && logit_rows[used] == row ? used++ : -1;
      const auto [chunk, position] = micro_batch.locate(row);
      if (!chunk.is_wanted()) continue;
      if (!comes_first(chunk, position)) {
        chunk.sequence->consult_grammar(position);
        outcomes[index] = chunk.sequence->evaluate(position, logits_of(index), pool_.get());
      }
      ++micro_batch.taken_rows[&chunk - micro_batch.chunks.data()];
      advance(*chunk.sequence, position, recorder.choices(row), index < 0 ? RowOutcome() : std::move(outcomes[index]));
    }
  }

  /// A row cannot be taken twice, so a request that fails halfway through one ends. The others go on.
  void advance(Sequence& sequence, int64_t position, const RowChoices& choices, RowOutcome outcome) {
    if (advanced_.empty() || advanced_.back() != sequence.id) advanced_.push_back(sequence.id);
    try {
      if (sequence.capture) sequence.capture->record(position, choices);
      const int64_t tokens_before = std::ssize(sequence.tokens());
      sequence.advance(std::move(outcome));
      stats_.generated_tokens += std::ssize(sequence.tokens()) - tokens_before;
      scheduler_.advanced(sequence);
    } catch (const std::bad_alloc&) {
      scheduler_.remove(sequence);
      sequence.abort_for_memory();
    }
  }

  LogSink log_;
  std::shared_ptr<Ranks> ranks_;
  Link* link_;  ///< null without ranks
  Setup setup_;
  const Resolved& run_;
  std::shared_ptr<ThreadPool> pool_;
  Stages stages_;
  Stage& stage_;
  std::unique_ptr<SavedPrefixes> saved_;
  std::unique_ptr<Pipeline> pipeline_;
  Scheduler scheduler_;
  std::unique_ptr<Drafter> drafter_;
  DraftPolicy policy_;
  std::map<RequestId, std::unique_ptr<Sequence>> sequences_;
  std::vector<RequestId> advanced_;      ///< has room for every running request
  std::list<MicroBatch> micro_batches_;  ///< on other ranks, oldest first
  std::vector<SlotCopy> unsent_copies_;  ///< that only this rank has made
  RequestId next_id_ = 0;
  EngineStats stats_;
  bool busy_ = false;
};

Engine::Engine(const std::filesystem::path& folder, const EngineSettings& settings, EngineOptions options) {
  if (!options.ranks && settings.pipeline_parallel_size > 1) {
    options.ranks = std::make_shared<Ranks>(settings.pipeline_parallel_size);
  }
  const std::shared_ptr<Ranks> ranks = options.ranks;
  try {
    state_ = std::make_unique<State>(folder, settings, std::move(options));
  } catch (...) {
    if (ranks) close_for_exception(*ranks);
    throw;
  }
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

CheckedRequest Engine::check(Request request) const {
  if (rank() != 0) fail("this is rank ", rank(), ", and only rank 0 takes requests; call follow() on the others");
  check_weights();
  return CheckedRequest(std::make_unique<Sequence>(std::move(request), state_->setup()));
}

Engine::RequestId Engine::submit(CheckedRequest request) {
  static_cast<void>(request.sequence());  // refuses one that was moved from
  return state_->submit(std::move(request.sequence_));
}

Logprobs Engine::take_logprobs(RequestId id) {
  Output& output = state_->find(id).output;
  return {std::exchange(output.input_logprobs, {}), std::exchange(output.output_logprobs, {})};
}

Engine::RequestId Engine::submit(Request request) { return submit(check(std::move(request))); }
const std::vector<Engine::RequestId>& Engine::advanced() const { return state_->advanced(); }
void Engine::check_weights() const { state_->check_weights(); }
bool Engine::step(const std::function<void()>& poll) { return state_->step(poll); }
void Engine::follow(const std::function<void()>& poll) { state_->follow(poll); }
int Engine::rank() const { return state_->rank(); }
const Output& Engine::output(RequestId id) const { return state_->find(id).output; }
Output Engine::release(RequestId id, std::optional<int64_t> kept_tokens) { return state_->release(id, kept_tokens); }
bool Engine::flush_cache() { return state_->flush_cache(); }
void Engine::retract() { state_->retract(); }
const EngineInfo& Engine::info() const { return state_->setup().info; }
const EngineSettings& Engine::settings() const { return state_->setup().settings; }
const MemoryPlan& Engine::plan() const { return state_->setup().plan; }
std::vector<Allocation> Engine::allocations() const { return state_->allocations(); }
EngineStats Engine::stats() const { return state_->stats(); }

void Engine::update_weights(const std::filesystem::path& folder, const std::optional<std::string>& version) {
  state_->update_weights([&](Stages& stages) { return stages.load(folder); }, &folder, version);
}

void Engine::update_weights(std::span<const NamedTensor> tensors, const std::optional<std::string>& version) {
  if (tensors.empty()) fail("the update holds no tensors; give at least one");
  std::vector<StoredTensor> stored;
  for (const NamedTensor& tensor : tensors) stored.push_back({tensor.dtype, tensor.shape, tensor.bytes, tensor.name});
  state_->update_weights([&](Stages& stages) { return stages.load(stored); }, nullptr, version);
}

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
