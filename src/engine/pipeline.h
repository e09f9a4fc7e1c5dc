#pragma once

#include "distributed/link.h"
#include "distributed/wire.h"
#include "engine/stages.h"

namespace fulmen {

/// Passes go round the ranks: from rank 0 through each stage, and from the last back to rank 0 as logits. Every rank
/// runs them in the same order, so a page or a slot that rank 0 reuses is reused in order everywhere.
class Pipeline {
 public:
  /// All three must outlive it.
  Pipeline(Link& link, Stages& stages, const Resolved& run);

  struct Logits {
    std::span<float> logits;
    std::span<const float> states;  ///< as from Stage::states, with the first group
  };

  /// Sends a pass on to the next stage.
  void hand_on(const ScheduledBatch& work, const ChoiceRecorder& recorder, const Pass& pass, const Link::Poll& poll);
  /// On rank 0: the next group of logits of the oldest pass, which last until the next call. With the first group
  /// come the captured choices, for the recorder, and the count of NaN scores, for the work.
  Logits receive_logits(ScheduledBatch& work, const ChoiceRecorder& recorder, bool is_first, const Link::Poll& poll);
  /// On rank 0, with no pass under way: has every other rank load the checkpoint, and then use it. If one cannot, none
  /// does, and this throws.
  void update_others(const std::filesystem::path& folder);
  /// On any other rank: waits for a pass or an order, carries it out and sends it on.
  void follow_next(const Link::Poll& poll);

 private:
  using Parts = std::vector<std::span<const std::byte>>;

  enum class Kind : uint8_t { pass, load, use, discard };

  /// It goes round the ranks as a pass does.
  struct Order {
    Kind kind;
    std::string folder;
    std::string checksum;
    std::string failure;
  };

  void send(const Order& order);
  Order send_round(const Order& order);
  void carry_out(Order& order);
  void run_pass(WireReader& header, std::span<std::byte> payload, const Link::Poll& poll);
  void send(std::string_view header, const Parts& parts, const Link::Poll& poll);
  Link::Message receive(const Link::Poll& poll) {
    return link_.receive((link_.rank() + link_.size() - 1) % link_.size(), poll);
  }
  void send_logits(const ScheduledBatch& work, const ChoiceRecorder& recorder, const Pass& pass,
                   const Link::Poll& poll);

  Link& link_;
  Stages& stages_;
  Stage& stage_;
  const Resolved& run_;
  Stages::Loaded loaded_;
};

}  // namespace fulmen
