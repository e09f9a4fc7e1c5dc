// Drives the scheduler, the prefix cache and the page pool through random operations, with no network. A token's "cache
// row" is a hash of its whole prefix and its salt, so a pass that is given a wrong page or slot reads a wrong hash.

#include <algorithm>
#include <cstdlib>
#include <list>
#include <map>
#include <random>

#include "engine/batch.h"
#include "failing_new.h"
#include "support.h"

namespace fulmen::test {
namespace {

using Hash = uint64_t;

Hash extended(Hash prefix, int64_t token) { return ((prefix ^ prefix >> 29) + token + 1) * 0x9E3779B97F4A7C15; }
/// Few, so that prefixes are often shared.
int32_t token_after(Hash prefix) { return static_cast<int32_t>((prefix >> 40) % 3); }
int32_t choice_at(Hash prefix, int64_t position) { return static_cast<int32_t>((prefix >> 20) % (position + 1)); }

std::vector<Hash> hashes_of(std::span<const int32_t> tokens, std::string_view salt) {
  std::vector<Hash> hashes;
  for (const int32_t token : tokens) hashes.push_back(extended(hashes.empty() ? salt.size() : hashes.back(), token));
  return hashes;
}

struct Totals {
  int64_t finished = 0;
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
  int64_t failed_allocations = 0;
  int64_t accepted_drafts = 0;
  int64_t rejected_drafts = 0;
  int64_t restored_tokens = 0;
};

/// The hash after each of a request's latest positions, which draft rows overwrite as V4's do.
using Ring = std::array<Hash, 4>;
constexpr int64_t kMostDrafts = std::tuple_size_v<Ring> - 1;

struct Caches final : SavedPrefixes::Contents {
  Caches(std::vector<Hash>& cells, std::vector<Ring>& slots, int64_t page_size)
      : cells(cells), slots(slots), page_size(page_size) {}

  [[nodiscard]] int64_t bytes(CachePart part) const override {
    return part == CachePart::page ? 8 * page_size : slots.empty() ? 0 : static_cast<int64_t>(sizeof(Ring));
  }
  [[nodiscard]] Hash* at(CachePart part, int32_t number) const {
    return part == CachePart::page ? &cells.at(number * page_size) : slots.at(number).data();
  }
  void download(CachePart part, int32_t number, std::byte* host) const override {
    std::memcpy(host, at(part, number), bytes(part));
  }
  void upload(CachePart part, int32_t number, const std::byte* host) const override {
    std::memcpy(at(part, number), host, bytes(part));
  }

  std::vector<Hash>& cells;
  std::vector<Ring>& slots;
  int64_t page_size;
};

class Simulation {
 public:
  Simulation(const TemporaryFolder& model, uint64_t seed, Totals& totals)
      : random_(seed),
        totals_(totals),
        limits_(draw_limits()),
        setup_(model.path, settings(), ""),
        cells_(limits_.pages * limits_.page_size),
        slots_(limits_.slots),
        saved_(limits_.passes == 1 && seed % 4 == 0 ? open_disk(model.path / "saved") : nullptr),
        scheduler_(
            limits_, [this](int32_t from, int32_t to) { slots_.at(to) = slots_.at(from); }, saved_.get()) {}

  void run() {
    for (int operation = 0; operation < 300 && !testing::Test::HasFailure(); ++operation) {
      const int64_t choice = below(100);
      if (choice < 12) {
        submit();
      } else if (choice < 15 && !live_.empty()) {
        release(std::next(live_.begin(), below(std::ssize(live_))));
      } else if (choice < 17) {
        interrupt();
      } else if (choice < 19) {
        EXPECT_EQ(scheduler_.flush(), std::ranges::all_of(live_, &Sequence::finished));
      } else {
        step(/*may_fail=*/choice < 24);
      }
      check_books();
    }
    drain();
  }

 private:
  struct MicroBatch {
    std::vector<ScheduledChunk> chunks;
    std::vector<Hash> rows;
  };

  int64_t below(int64_t end) { return static_cast<int64_t>(random_() % end); }

  std::unique_ptr<SavedPrefixes> open_disk(const std::filesystem::path& folder) {
    std::filesystem::remove_all(folder);
    DiskStore disk(folder, 4096 * (10 + below(100)), [](const std::string& line) { FAIL() << line; });
    return std::make_unique<SavedPrefixes>(setup_, std::move(disk),
                                           std::make_unique<Caches>(cells_, slots_, limits_.page_size));
  }

  Scheduler::Limits draw_limits() {
    Scheduler::Limits limits = {.pages = 4 + below(20),
                                .slots = below(2) * (1 + below(8)),
                                .page_size = 1 + below(5),
                                .chunk_rows = 1 + below(16),
                                .max_running = 1 + below(6),
                                .capture_bytes = (2 + below(30)) * 600,
                                .caches_prefixes = below(8) > 0,
                                .passes = 1 + below(3),
                                .speculates = below(2) == 0};
    limits.step_rows = limits.chunk_rows + limits.max_running;
    return limits;
  }

  [[nodiscard]] EngineSettings settings() const {
    return {.page_size = limits_.page_size,
            .threads = 1,
            .max_total_tokens = limits_.pages * limits_.page_size,
            .index_topk = 1,
            .enable_return_indexer_topk = true,
            .capture_memory_bytes = limits_.capture_bytes};
  }

  void submit() {
    Request request = {.sampling = {.max_new_tokens = below(12), .temperature = 0}};
    const int64_t size = 1 + below(std::min<int64_t>(std::ssize(cells_) - 1, 30));
    const int64_t shared = below(size + 1);
    const int64_t family = below(2);
    for (int64_t i = 0; i < size; ++i) request.input_ids.push_back(i < shared ? family : below(3));
    if (!last_turn_.empty() && std::ssize(last_turn_) < std::ssize(cells_) && below(4) == 0)
      request.input_ids = last_turn_;
    const int64_t prompt = std::ssize(request.input_ids);
    request.return_indexer_topk = below(2) == 0;
    if (request.return_indexer_topk) request.indexer_topk_start_len = below(2) * below(prompt + 1);
    request.return_logprob = below(4) == 0;
    if (request.return_logprob) request.logprob_start_len = below(prompt + 1);
    request.cache_salt = below(4) == 0 ? "other" : "";
    try {
      live_.emplace_back(request, setup_).id = submitted_++;
      scheduler_.add(live_.back());
      requests_[&live_.back()] = request;
    } catch (const Error& error) {
      EXPECT_NE(std::string_view(error.what()).find("capture_memory_bytes"), std::string_view::npos) << error.what();
    }
  }

  /// Returns false if there was nothing to do.
  bool step(bool may_fail) {
    std::vector<ScheduledChunk> chunks;
    if (std::ssize(micro_batches_) < limits_.passes && (micro_batches_.empty() || below(4) > 0)) {
      if (!survives(may_fail, [&] { chunks = scheduler_.next_chunks(); })) {
        scheduler_.interrupted();
        return true;
      }
      if (micro_batches_.empty()) {
        EXPECT_EQ(chunks.empty(), std::ranges::all_of(live_, &Sequence::finished)) << "stalled";
      }
    }
    if (!chunks.empty()) {
      micro_batches_.push_back({chunks, compute(chunks)});
    } else if (!micro_batches_.empty()) {
      receive_batch(micro_batches_.front(), may_fail);
      micro_batches_.pop_front();
    } else {
      return false;
    }
    return true;
  }

  bool survives(bool may_fail, FunctionRef<void()> action) {
    const bool survived = survives_failing_new(below(12), may_fail ? 1 + below(2) * 100 : 0, action);
    totals_.failed_allocations += survived ? 0 : 1;
    return survived;
  }

  /// What a forward pass does: reads every earlier row and the slot, and writes its own.
  std::vector<Hash> compute(const std::vector<ScheduledChunk>& chunks) {
    const Batch batch = make_work(chunks, limits_.page_size, 1).batch;
    EXPECT_LE(batch.rows(), limits_.step_rows);
    int64_t prompt_rows = 0;
    std::vector<Hash> rows;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      const BatchRequest& request = batch.requests[i];
      const std::vector<Hash> expected = hashes_of(chunks[i].sequence->tokens(), chunks[i].sequence->cache_salt());
      Hash hash = chunks[i].sequence->cache_salt().size();
      for (int64_t position = 0; position < request.first_position; ++position) {
        const int32_t page = batch.pages[i * batch.table_width + position / limits_.page_size];
        hash = cells_.at(page * limits_.page_size + position % limits_.page_size);
        EXPECT_EQ(hash, expected[position]) << "position " << position << " in page " << page;
      }
      if (limits_.slots > 0 && request.first_position > 0) {
        EXPECT_EQ(slots_.at(request.slot)[(request.first_position - 1) % Ring().size()], hash) << "the slot";
      }
      for (int64_t row = request.rows.first; row < request.rows.first + request.rows.count; ++row) {
        const int64_t position = request.first_position + row - request.rows.first;
        const int32_t page = batch.pages[i * batch.table_width + position / limits_.page_size];
        rows.push_back(cells_.at(page * limits_.page_size + position % limits_.page_size) = hash =
                           extended(hash, batch.tokens[row]));
        if (limits_.slots > 0) slots_.at(request.slot)[position % Ring().size()] = hash;
        for (const StateCopy& copy : request.copies) {
          if (copy.length == position + 1) slots_.at(copy.slot) = slots_.at(request.slot);
        }
      }
      prompt_rows += chunks[i].sequence->is_decoding() ? 0 : request.rows.count;
    }
    EXPECT_LE(prompt_rows, limits_.chunk_rows);
    return rows;
  }

  void receive_batch(const MicroBatch& micro_batch, bool may_fail) {
    auto row = micro_batch.rows.begin();
    std::vector<Sequence*> advanced;
    for (const ScheduledChunk& chunk : micro_batch.chunks) {
      if (chunk.is_wanted()) advanced.push_back(chunk.sequence);
      for (int64_t position = chunk.first_position; position < chunk.first_position + chunk.rows; ++position, ++row) {
        if (!chunk.is_wanted()) continue;
        Sequence& sequence = *chunk.sequence;
        ASSERT_EQ(sequence.allocation.rows, position);
        std::vector<float> logits(sequence.needs_logits(position) ? 3 : 0);
        if (!logits.empty()) logits[token_after(*row)] = 1;
        const std::vector<int32_t> selections(setup_.run.capture_shape.selection_values(), choice_at(*row, position));
        const auto advance = [&] {
          if (sequence.capture) sequence.capture->record(position, {selections, {}});
          sequence.advance(logits.empty() ? RowOutcome() : sequence.evaluate(position, logits));
          scheduler_.advanced(sequence);
        };
        if (survives(may_fail, advance)) continue;
        scheduler_.remove(sequence);
        sequence.abort_for_memory();
      }
    }
    for (Sequence* sequence : advanced) {
      if (!survives(may_fail, [&] { draft(*sequence); })) scheduler_.interrupted();
    }
    for (Sequence* sequence : advanced) scheduler_.save(*sequence, sequence->finished());
  }

  /// Mostly the right tokens.
  void draft(Sequence& sequence) {
    if (!limits_.speculates || sequence.finished() || !sequence.is_decoding() || sequence.unscheduled_rows() == 0)
      return;
    Draft& draft = sequence.allocation.draft = {std::ssize(sequence.tokens())};
    const int64_t count =
        scheduler_.make_room_for_draft(sequence, std::min(below(kMostDrafts + 1), sequence.room_for_draft()));
    for (Hash hash = hashes_of(sequence.tokens(), sequence.cache_salt()).back(); draft.worth_verifying < count;
         ++draft.worth_verifying) {
      draft.guesses.push_back({below(3) == 0 ? static_cast<int32_t>(below(3)) : token_after(hash), 0});
      hash = extended(hash, draft.guesses.back().token);
    }
  }

  /// A pass that breaks off may have moved its requests' state on.
  void interrupt() {
    if (std::ssize(micro_batches_) < limits_.passes) {
      for (const ScheduledChunk& chunk : scheduler_.next_chunks()) {
        if (const std::optional<int32_t> slot = chunk.sequence->allocation.slot) slots_.at(*slot) = {};
      }
    }
    scheduler_.interrupted();
  }

  void release(std::list<Sequence>::iterator sequence) {
    EXPECT_TRUE(survives_failing_new(0, 100, [&] { scheduler_.remove(*sequence); }));
    const Request request = requests_.extract(&*sequence).mapped();
    const std::vector<int32_t> tokens(sequence->tokens().begin(), sequence->tokens().end());
    const Output output = sequence->take_output();
    live_.erase(sequence);
    if (output.error == "out of memory") return;

    const std::vector<Hash> hashes = hashes_of(tokens, request.cache_salt);
    const int64_t prompt = std::ssize(request.input_ids);
    for (int64_t i = prompt; i < std::ssize(tokens); ++i) EXPECT_EQ(tokens[i], token_after(hashes[i - 1]));
    std::vector<int32_t> choices;
    for (int64_t row = request.indexer_topk_start_len; request.return_indexer_topk && row + 1 < std::ssize(tokens);
         ++row) {
      choices.insert(choices.end(), setup_.run.capture_shape.selection_values(), choice_at(hashes[row], row));
    }
    if (output.finish == Finish::abort) choices.resize(std::min(choices.size(), output.choices.indexer_topk.size()));
    EXPECT_EQ(output.choices.indexer_topk, choices);
    if (output.finish == Finish::abort) return;
    ++totals_.finished;
    last_turn_.assign(tokens.begin(), tokens.end());
    EXPECT_EQ(std::ssize(tokens), std::min(prompt + request.sampling.max_new_tokens, std::ssize(cells_)));
    if (request.return_logprob) {
      EXPECT_EQ(std::ssize(output.input_logprobs), std::max<int64_t>(prompt - 1 - request.logprob_start_len, 0));
    }
  }

  /// What is not free is held by a request, and only cached pages are held twice.
  void check_books() const {
    std::map<int32_t, int> holders;
    std::map<int32_t, int> slot_holders;
    std::vector<int32_t> written_pages;
    std::map<bool, bool> one_waits;  // among those that capture, and those that do not
    for (const Sequence& sequence : live_) {
      const CacheAllocation& place = sequence.allocation;
      for (const int32_t page : place.pages) ++holders[page];
      written_pages.insert(written_pages.end(), place.pages.begin() + place.cached_pages, place.pages.end());
      if (const std::optional<int32_t> slot = place.slot) ++slot_holders[*slot];
      for (const StateCopy& copy : place.copies) ++slot_holders[copy.slot];
      const bool captures = requests_.at(&sequence).return_indexer_topk;
      EXPECT_FALSE(sequence.started && (one_waits[captures] || one_waits[false])) << "it overtook an earlier request";
      one_waits[captures] = one_waits[captures] || !sequence.started;
    }
    for (const int32_t page : written_pages) EXPECT_EQ(holders[page], 1) << "page " << page;
    for (const auto& [slot, count] : slot_holders) EXPECT_EQ(count, 1) << "slot " << slot;
    const EngineStats now = stats();
    EXPECT_EQ(now.free_pages + std::ssize(holders), limits_.pages);
    EXPECT_EQ(now.free_slots + std::ssize(slot_holders), limits_.slots);
    EXPECT_LE(now.running_requests, limits_.max_running);
    EXPECT_EQ(now.running_requests + now.waiting_requests,
              std::ssize(live_) - std::ranges::count_if(live_, &Sequence::finished));
    EXPECT_LE(now.capture_bytes, limits_.capture_bytes);
  }

  void drain() {
    for (int steps = 0; !testing::Test::HasFailure() && step(false); ++steps) {
      ASSERT_LT(steps, 20000) << "it makes no progress";
      check_books();
    }
    while (!live_.empty()) release(live_.begin());
    EXPECT_TRUE(scheduler_.flush());
    check_books();
    EXPECT_EQ(stats().cached_pages, 0);
    EXPECT_EQ(stats().capture_bytes, 0);
    totals_.preemptions += stats().preemptions;
    totals_.cached_tokens += stats().cached_tokens;
    totals_.accepted_drafts += stats().accepted_tokens;
    totals_.rejected_drafts += stats().draft_tokens - stats().accepted_tokens;
    totals_.restored_tokens += stats().restored_tokens;
  }

  [[nodiscard]] EngineStats stats() const {
    EngineStats stats;
    scheduler_.report(stats);
    return stats;
  }

  std::mt19937_64 random_;
  Totals& totals_;
  Scheduler::Limits limits_;
  Setup setup_;
  std::vector<Hash> cells_;
  std::vector<Ring> slots_;
  std::unique_ptr<SavedPrefixes> saved_;
  Scheduler scheduler_;
  std::list<Sequence> live_;  ///< in order of arrival
  std::map<const Sequence*, Request> requests_;
  std::list<MicroBatch> micro_batches_;
  std::vector<int64_t> last_turn_;
  int64_t submitted_ = 0;
};

TEST(Sequences, LogProbabilitiesStayWithinTheirLimit) {
  const TemporaryFolder model;
  write_tiny_llama(model);
  fulmen::Setup setup(model.path, {}, "");
  setup.info.max_reply_bytes = int64_t{10} * 256;
  Request request = {.input_ids = std::vector<int64_t>(6), .return_logprob = true, .top_logprobs_num = 1};
  Sequence sequence(request, setup);
  std::vector<float> logits(3);
  while (!sequence.finished()) sequence.advance(sequence.evaluate(sequence.allocation.rows, logits));
  EXPECT_EQ(sequence.output.finish, Finish::abort);
  EXPECT_EQ(sequence.output.output_logprobs.size(), 5);
  request.logprob_start_len = 0;
  EXPECT_TRUE(refuses([&] { const Sequence scored(request, setup); }, "raise logprob_start_len"));
}

TEST(SchedulerModel, AnyHistoryKeepsTheInvariants) {
  const char* asked = std::getenv("FULMEN_TEST_HISTORIES");
  const int64_t histories = asked == nullptr ? 600 : std::stoll(asked);
  const TemporaryFolder model;
  write_tiny_llama(model);
  Totals totals;
  for (int64_t seed = 0; seed < histories && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Simulation(model, seed, totals).run();
  }
  for (const int64_t total : {totals.finished, totals.preemptions, totals.cached_tokens, totals.failed_allocations,
                              totals.accepted_drafts, totals.rejected_drafts, totals.restored_tokens}) {
    EXPECT_GT(total, histories);
  }
}

}  // namespace
}  // namespace fulmen::test
