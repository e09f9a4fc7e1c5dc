#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace fulmen {

class Link;
class Transport;

/// This process's place among those of an MPI job, which run one engine together. See docs/engine.md.
/// When the job fails, each process has 2.5 seconds to close its Ranks, and is ended after that.
class Ranks {
 public:
  /// Waits for the other processes. Throws if there is no MPI, no launcher, or another number of them.
  explicit Ranks(std::int64_t count);
  explicit Ranks(std::unique_ptr<Transport> transport);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// Throws, with the reason, once a rank has stopped or died.
  void check() const;
  /// For SIGTERM, which a launcher sends just before it kills what is left of a job: from now on, half a second of
  /// silence means that a rank has died.
  void hurry();
  /// Ends the job on every rank. A reason makes that a failure. Returns whether another rank, rank 0, was there to
  /// report it.
  bool close(const std::string& reason = "");

  /// For the one engine that uses them.
  Link& claim();

 private:
  std::unique_ptr<Link> link_;
  bool claimed_ = false;
};

}  // namespace fulmen
