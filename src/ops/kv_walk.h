#pragma once

#include <algorithm>
#include <array>

#include "formats/page_walk.h"
#include "fulmen/attention.h"
#include "kernels/model_ops.h"

namespace fulmen {

/// Turns a row's selection into blocks of pointers for one KV head. Blocks are cut by count alone, so paging never
/// changes a sum.
class KvWalk {
 public:
  /// A null `selection` stands for every position below `length`.
  KvWalk(const AttentionParams& params, int64_t row, int64_t kv_head, int64_t length, const int32_t* selection)
      : pages_(params.cache.pages, params.table, row),
        format_{params.cache.dtype, params.cache.width, params.cache.rope_dim},
        layout_{format_.bytes(), params.cache.pages.page_size},
        key_offset_(kv_row_bytes(format_.dtype, kv_head * params.layout.key_dim)),
        value_offset_(kv_row_bytes(format_.dtype, params.layout.value_offset + kv_head * params.layout.value_dim)),
        unit_(params.unit),
        length_(length),
        entry_(selection),
        entries_end_(selection == nullptr ? nullptr : selection + params.k),
        run_end_(selection == nullptr ? length : 0) {}

  /// The block is empty once the positions have run out.
  void fill(KvBlock& block) {
    std::array<int32_t, kAttentionKeys> positions;  // NOLINT(*-member-init): only the first `count` are read
    const int count = next_positions(positions);
    const RowPages pages = pages_;
    const KeyPageLayout layout = layout_;
    const int64_t key_offset = key_offset_;
    const int64_t key_to_value = value_offset_ - key_offset_;
    if (count > 0) {
      for (int i = 0; i < count; ++i) block.keys[i] = layout.values(pages.locate(positions[i])) + key_offset;
      std::fill(block.keys.begin() + count, block.keys.end(), block.keys[count - 1]);
      for (int i = 0; i < kAttentionKeys; ++i) block.values[i] = block.keys[i] + key_to_value;
    }
    for (int i = 0; count > 0 && layout.bytes.scales > 0 && i < kAttentionKeys; ++i) {
      block.scales[i] = layout.scales(pages.locate(positions[std::min(i, count - 1)]));
    }
    block.format = format_;
    block.count = count;
  }

  /// For a selection of single positions. Returns whether any were left. Inlined, its loop spills.
  [[gnu::noinline]] bool fill(GatheredRows& rows) {
    const RowPages pages = pages_;
    const KeyPageLayout layout = layout_;
    const int64_t key_offset = key_offset_;
    const std::byte** key = rows.keys.data();
    while (key == rows.keys.data() && entry_ != entries_end_) {
      const std::span entries(entry_, std::min<int64_t>(entries_end_ - entry_, kGatheredKeys));
#pragma GCC unroll 4
      for (const int32_t entry : entries) {
        if (entry >= 0) *key++ = layout.values(pages.locate(entry)) + key_offset;
      }
      entry_ += entries.size();
    }
    rows.count = static_cast<int>(key - rows.keys.data());
    rows.key_to_value = value_offset_ - key_offset_;
    if (rows.count > 0) std::fill_n(key, rows.keys.size() - kGatheredKeys, key[-1]);
    return rows.count > 0;
  }

 private:
  int next_positions(std::array<int32_t, kAttentionKeys>& positions) {
    int count = 0;
    if (entries_end_ - entry_ >= kAttentionKeys && unit_ == 1) {
      int32_t signs = 0;
      for (int i = 0; i < kAttentionKeys; ++i) signs |= positions[i] = entry_[i];
      if (signs >= 0) {
        entry_ += kAttentionKeys;
        return kAttentionKeys;
      }
    }
    if (unit_ == 1) {
      for (; entry_ != entries_end_ && count < kAttentionKeys; ++entry_) {
        positions[count] = *entry_;
        count += *entry_ >= 0 ? 1 : 0;
      }
    }
    while (count < kAttentionKeys) {
      if (position_ < run_end_) {
        positions[count++] = static_cast<int32_t>(position_++);
      } else if (entry_ == entries_end_) {
        break;
      } else if (const int32_t entry = *entry_++; entry >= 0) {
        position_ = entry * unit_;
        run_end_ = std::min(position_ + unit_, length_);
      }
    }
    return count;
  }

  RowPages pages_;
  KvFormat format_;
  KeyPageLayout layout_;
  int64_t key_offset_;
  int64_t value_offset_;
  int64_t unit_;
  int64_t length_;
  const int32_t* entry_;
  const int32_t* entries_end_;
  int64_t position_ = 0;
  int64_t run_end_;
};

}  // namespace fulmen
