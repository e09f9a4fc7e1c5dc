#pragma once

// DeepSeek V4's attention: the state that each request keeps in rings, its compressor, and its window.

#include "formulas/team.h"

namespace fulmen {

/// A ring for each slot, with a row for each of a request's latest tokens. Older rows are overwritten.
struct Rings {
  std::byte* data = nullptr;
  int64_t slot_bytes = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;

  /// A position has 32 bits, whose division is the faster.
  [[nodiscard]] constexpr std::byte* at(int64_t slot, int64_t position) const {
    return data + slot * slot_bytes + static_cast<uint32_t>(position) % static_cast<uint32_t>(rows) * row_bytes;
  }
};

/// One request's rows in a pass.
struct RequestRows {
  int32_t first_row;
  int32_t first_position;
  int32_t slot;  ///< holds its state before those rows
};

/// Each request's latest rows of one kind, whether they come from this pass or from its ring.
struct History {
  Rings rings;
  const std::byte* fresh;  ///< a row for each row of the pass, as large as the rings'

  /// The position is in this pass, or among the ring's worth before it.
  [[nodiscard]] constexpr const std::byte* at(RequestRows request, int64_t position) const {
    if (position < request.first_position) return rings.at(request.slot, position);
    return fresh + (request.first_row + position - request.first_position) * rings.row_bytes;
  }
};

/// Puts a request's positions from `first` to `end` into a slot's ring, as far as they fit.
struct RingWrite {
  RequestRows request;
  int32_t slot;
  int32_t first;
  int32_t end;
};

/// No write may read a ring that another one changes.
struct SaveRings {
  History history;
  const RingWrite* writes;
  int64_t count;
  int64_t most_rows;  ///< in a write, and at most the ring's

  [[nodiscard]] constexpr int64_t tasks() const { return count * most_rows; }
  [[nodiscard]] constexpr int64_t width() const { return history.rings.row_bytes / 4; }
};

template <class Team>
FULMEN_FORMULA void compute(const SaveRings& op, int64_t task, Team team) {
  const RingWrite write = op.writes[task / op.most_rows];
  const int64_t position = write.end - 1 - task % op.most_rows;
  if (position < write.first) return;
  const Rings& rings = op.history.rings;
  team.copy(rings.at(write.slot, position), op.history.at(write.request, position), rings.row_bytes);
}

/// How a compressor pools groups of `ratio` tokens into entries of `dim` values.
struct CompressorShape {
  int64_t ratio;
  int64_t dim;
  bool overlaps;  ///< whether an entry also pools the group before its own, through a second set of channels

  [[nodiscard]] constexpr int64_t groups() const { return overlaps ? 2 : 1; }
  [[nodiscard]] constexpr int64_t channels() const { return groups() * dim; }
};

/// The entry that a request's token completes. An `end` of 0 is padding.
struct ClosedEntry {
  RequestRows request;
  int32_t end;  ///< that token's position plus one
};

/// entry = sum over its tokens s of softmax_s(gate_s) * value_s, channel by channel.
struct PoolEntries {
  static constexpr int64_t kChannels = 32;  ///< in a task

  CompressorShape shape;
  History state;
  int64_t column;  ///< where its values start in a row of the state; its gates follow them
  const ClosedEntry* entries;
  Tensor out;

  [[nodiscard]] constexpr int64_t tasks() const { return out.rows * ceil_div(shape.dim, kChannels); }
  [[nodiscard]] static constexpr int64_t width() { return 16 * kChannels; }
};

template <class Team>
FULMEN_FORMULA void compute(const PoolEntries& op, int64_t task, Team team) {
  const CompressorShape shape = op.shape;
  const int64_t parts = ceil_div(shape.dim, PoolEntries::kChannels);
  const int64_t first_channel = task % parts * PoolEntries::kChannels;
  const ClosedEntry entry = op.entries[task / parts];
  const int64_t first = std::max<int64_t>(entry.end - shape.groups() * shape.ratio, 0);
  float* out = op.out.row(task / parts) + first_channel;
  team.for_each(std::min(shape.dim - first_channel, int64_t{PoolEntries::kChannels}), [&](int64_t i) {
    // The entry's own group gives its last `dim` channels, and the group before gives its first.
    const auto value_at = [&](int64_t position) {
      return reinterpret_cast<const float*>(op.state.at(entry.request, position)) + op.column + first_channel + i +
             (position < entry.end - shape.ratio ? 0 : shape.channels() - shape.dim);
    };
    float peak = -kInfinity;
    for (int64_t at = first; at < entry.end; ++at) peak = std::max(peak, value_at(at)[shape.channels()]);
    float mass = 0;
    float sum = 0;
    for (int64_t at = first; at < entry.end; ++at) {
      const float* value = value_at(at);
      const float weight = expf(value[shape.channels()] - peak);
      mass += weight;
      sum += weight * *value;
    }
    out[i] = entry.end == 0 ? 0 : sum / mass;
  });
}

/// Each row's latest tokens, oldest first, in an array that holds the pass's rows and then each request's ring.
struct WindowIndices {
  const int32_t* lengths;
  const int32_t* row_request;
  const RequestRows* requests;
  int64_t rows;
  int64_t window;
  int32_t* indices;  ///< [rows, window]
  int32_t* sizes;    ///< [rows]: each becomes `size`
  int32_t size;
  int32_t spare_rows = 0;  ///< that a ring has besides the window's

  [[nodiscard]] constexpr int64_t tasks() const { return rows; }
  [[nodiscard]] constexpr int64_t width() const { return window; }
};

template <class Team>
FULMEN_FORMULA void compute(const WindowIndices& op, int64_t row, Team team) {
  const int64_t ring_rows = op.window + op.spare_rows;
  const int64_t ring = op.rows + op.row_request[row] * ring_rows;
  const int64_t first_fresh = op.requests[op.row_request[row]].first_position;
  team.for_each(op.window, [&](int64_t i) {
    const int64_t position = op.lengths[row] - op.window + i;
    const int64_t index = position < first_fresh ? ring + position % ring_rows : row - op.window + 1 + i;
    op.indices[row * op.window + i] = position < 0 ? -1 : static_cast<int32_t>(index);
  });
  if (team.leads()) op.sizes[row] = op.size;
}

/// Part of a softmax: its own normalised output, and its log-sum-exp, for each row and head.
struct PartialAttention {
  Tensor out;
  Tensor log_sum_exp;
};

/// Leaves in `near` the output of one softmax over both parts and a sink.
struct JoinAttention {
  PartialAttention near;
  PartialAttention far;  ///< has no rows if there is none
  const float* sinks;    ///< one for each head

  [[nodiscard]] constexpr int64_t tasks() const { return near.out.rows * near.log_sum_exp.width; }
  [[nodiscard]] constexpr int64_t width() const { return near.out.width / near.log_sum_exp.width; }
};

template <class Team>
FULMEN_FORMULA void compute(const JoinAttention& op, int64_t task, Team team) {
  const bool has_far = op.far.out.rows > 0;
  const float sink = op.sinks[task % op.near.log_sum_exp.width];
  const float near_log = op.near.log_sum_exp.data[task];
  const float far_log = has_far ? op.far.log_sum_exp.data[task] : -kInfinity;
  const float peak = fmaxf(fmaxf(near_log, far_log), sink);
  const float near_mass = expf(near_log - peak);
  const float far_mass = expf(far_log - peak);
  const float total = near_mass + far_mass + expf(sink - peak);
  const float near_share = near_mass / total;
  const float far_share = far_mass / total;
  float* near = head_of(op.near.out, op.width(), task);
  if (!has_far) return team.map(near, op.width(), [=](int64_t i) { return near[i] * near_share; });
  const float* far = head_of(op.far.out, op.width(), task);
  team.map(near, op.width(), [=](int64_t i) { return near[i] * near_share + far_share * far[i]; });
}

}  // namespace fulmen
