#pragma once

#include <atomic>
#include <thread>
#include <utility>

#include "support.h"
#include "thread_ranks.h"

namespace fulmen::test {

struct Interrupted {};

/// Rank 0's engine, with a thread for each other rank.
class Job {
 public:
  using Settings = std::function<EngineSettings(int rank)>;

  Job(const std::filesystem::path& folder, int count, const Settings& settings) : network(count), errors(count) {
    const auto load = [=, this](int rank, const std::shared_ptr<Ranks>& own) {
      EngineSettings chosen = settings(rank);
      chosen.pipeline_parallel_size = count;
      chosen.threads = 1;
      return std::make_unique<Engine>(folder, chosen, EngineOptions{.log = [](auto, const auto&) {}, .ranks = own});
    };
    for (int rank = 1; rank < count; ++rank) {
      threads_.emplace_back(
          [=, this] { noting_errors(rank, [&] { load(rank, join(rank))->follow([&] { poll(rank); }); }); });
    }
    ranks = join(0);
    noting_errors(0, [&] { engine = load(0, ranks); });
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job() { close(); }

  void close() {
    ranks->close();
    for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  }

  Network network;
  std::vector<std::string> errors;
  std::atomic<int> failing_rank = -1;
  std::shared_ptr<Ranks> ranks;
  std::unique_ptr<Engine> engine;

 private:
  std::shared_ptr<Ranks> join(int rank) {
    return std::make_shared<Ranks>(std::make_unique<ThreadTransport>(network, rank));
  }

  void poll(int rank) const {
    if (failing_rank == rank) throw Error("its disk is full");
  }

  void noting_errors(int rank, const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      errors[rank] = error.what();
    }
  }

  std::vector<std::thread> threads_;
};

inline Job::Settings all_with(const std::vector<std::string>& assignments) {
  return [=](int /*rank*/) { return settings_with(assignments); };
}

}  // namespace fulmen::test
