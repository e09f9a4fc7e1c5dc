#pragma once

#include <span>

#include "engine/setup.h"
#include "fulmen/request.h"

namespace fulmen {

/// One request, from its checks to its last token.
class Sequence {
 public:
  /// Throws if the request could never run. The setup must outlive it.
  Sequence(Request request, const Setup& setup);

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] bool finished() const { return output.finish != Finish::running; }
  /// The most tokens that it can ever run through the model.
  [[nodiscard]] int64_t most_rows() const;
  [[nodiscard]] int64_t pending_rows() const;
  [[nodiscard]] int32_t token(int64_t position) const;

  [[nodiscard]] bool needs_logits(int64_t position) const;
  /// Counts the next row as run. Its logits, which are overwritten, are empty unless needs_logits().
  void advance(std::span<float> logits);
  /// Cuts the captured choices to the rows that count, and hands the output over.
  Output take_output();

  Output output;
  std::vector<int32_t> pages;

 private:
  void check_prompt() const;
  void check_capture() const;
  void emit(std::span<float> logits);
  [[nodiscard]] bool scores_prompt_at(int64_t position) const;

  Request request_;
  const Setup& setup_;
  int64_t max_new_tokens_ = 0;
  std::vector<int64_t> stop_tokens_;
};

}  // namespace fulmen
