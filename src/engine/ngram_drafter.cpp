#include <algorithm>

#include "engine/drafter.h"

namespace fulmen {
namespace {

struct Match {
  int64_t length = 0;
  int64_t end = 0;
};

/// The longest earlier run that equals the text's end, and of several the latest.
Match longest_match(std::span<const int32_t> tokens, int64_t most) {
  const int64_t size = std::ssize(tokens);
  Match best;
  for (int64_t end = size - 1; end > best.length && best.length < most; --end) {
    // Testing the token that a longer match would add skips nearly every place.
    if (tokens[end - 1 - best.length] != tokens[size - 1 - best.length]) continue;
    int64_t length = 0;
    while (length < std::min(end, most) && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length > best.length) best = {length, end};
  }
  return best;
}

class NgramDrafter final : public Drafter {
 public:
  explicit NgramDrafter(const Speculation& speculation) : speculation_(speculation) {}

  void draft(const FinishedPass& /*pass*/, std::vector<DraftWish> wishes, DraftPolicy& policy,
             const std::function<void()>& /*poll*/) override {
    for (DraftWish& wish : wishes) {
      const Sequence& sequence = *wish.sequence;
      Match match = longest_match(sequence.tokens(), speculation_.most_match);
      if (match.length < speculation_.least_match) continue;
      // A match that is near the end goes on into its own guesses, as a repetition does.
      while (add_guess(wish, {sequence.token_at(match.end++), confidence_of(match.length++)}, policy)) {
      }
    }
  }

 private:
  static int32_t confidence_of(int64_t length) {
    return static_cast<int32_t>(DraftPolicy::kClasses * length / (length + 3));
  }

  Speculation speculation_;
};

}  // namespace

std::unique_ptr<Drafter> make_ngram_drafter(const Speculation& speculation) {
  return std::make_unique<NgramDrafter>(speculation);
}

}  // namespace fulmen
