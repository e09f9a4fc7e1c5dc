#pragma once

#include <functional>
#include <span>

#include "engine/scheduler.h"

namespace fulmen {

/// For one pass, imposes each request's forced choices and copies out those that it asked for.
class ChoiceRecorder final : public PassObserver {
 public:
  ChoiceRecorder(const ModelDescription& model, std::span<const Piece> pieces, const std::function<void()>& poll)
      : pieces_(pieces),
        poll_(poll),
        selections_{&Choices::indexer_topk, &Request::return_indexer_topk, model.selecting_layers(),
                    model.indexer.topk},
        routes_{&Choices::routed_experts, &Request::return_routed_experts, model.expert_layers(),
                model.experts.per_token} {}

  void selected(std::span<int32_t> positions) override { exchange(selections_, positions.data()); }
  void routed(std::span<int32_t> experts) override { exchange(routes_, experts.data()); }
  void poll() override {
    if (poll_) poll_();
  }

 private:
  struct Kind {
    std::vector<int32_t> Choices::*array;
    bool Request::*wanted;
    int64_t layers;
    int64_t width;
    int64_t next_layer = 0;
  };

  void exchange(Kind& kind, int32_t* row) const {
    const int64_t layer = kind.next_layer++;
    for (const auto& [sequence, first, rows] : pieces_) {
      const std::vector<int32_t>& forced = sequence->request().forced.*kind.array;
      std::vector<int32_t>& recorded = sequence->output.choices.*kind.array;
      const bool wanted = sequence->request().*kind.wanted;
      const int64_t start = sequence->request().choices_start_len;
      const int64_t row_size = kind.layers * kind.width;
      if (wanted && layer == 0 && first + rows > start) {
        recorded.reserve((sequence->most_rows() - start) * row_size);
        recorded.resize((first + rows - start) * row_size);
      }
      for (int64_t position = first; position < first + rows; ++position, row += kind.width) {
        const int64_t offset = position * row_size + layer * kind.width;
        if (!forced.empty()) std::copy_n(&forced[offset], kind.width, row);
        if (wanted && position >= start) std::copy_n(row, kind.width, &recorded[offset - start * row_size]);
      }
    }
  }

  std::span<const Piece> pieces_;
  const std::function<void()>& poll_;
  Kind selections_;
  Kind routes_;
};

}  // namespace fulmen
