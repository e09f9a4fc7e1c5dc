#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"

namespace fulmen {

inline constexpr std::string_view kSingleFile = "model.safetensors";
inline constexpr std::string_view kShardIndex = "model.safetensors.index.json";

/// Wherever a stored name holds `saved`, the loader asks for `published`.
struct Renaming {
  std::string_view saved;
  std::string_view published;
};

/// Without the leading "model." and "language_model.", which depend on the class that saved it.
std::string_view bare_name(std::string_view name);

/// The mapped files of a model folder, or the parts of a GGUF file. As in transformers, the index only names the
/// files, and all that they hold counts.
class Shards {
 public:
  using Tensors = std::map<std::string, const StoredTensor*, std::less<>>;

  /// The renamings apply in order.
  Shards(const std::filesystem::path& folder, std::span<const Renaming> renamings);
  /// Copies of `fresh`, over those of `base`, which is in memory. None counts as read.
  Shards(const Shards& base, std::span<const StoredTensor> fresh, std::span<const Renaming> renamings);

  /// By its published name, under any prefix. Null if there is none.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const;
  /// By their bare published names.
  [[nodiscard]] const Tensors& tensors() const { return tensors_; }
  /// Describes a tensor that the index lists and its shard lacks; empty if there is none.
  [[nodiscard]] const std::string& index_fault() const { return index_fault_; }

  /// Unmaps and forgets every tensor that has not been read, as far as whole pages of memory allow.
  void drop_unread();
  /// Copies the tensors that have been read, and closes the files, which anyone may then change. Nothing may still
  /// point into those.
  void move_into_memory();
  /// Takes the tensors of a module from `other`, which is in memory, unless it has any of its own.
  void inherit(const Shards& other, std::string_view module);
  /// Forgets the unread tensors that it shares with `base`, since others have taken their place.
  void drop_superseded(const Shards& base);
  /// Forgets a tensor, if it shares that with `base`.
  void drop_shared(const Shards& base, std::string_view name);
  [[nodiscard]] bool is_mapped() const { return held_.empty(); }
  [[nodiscard]] std::vector<const TensorFile*> files() const;
  /// Throws if one of the files has been written to since it was opened.
  void check_unchanged() const;

 private:
  /// Returns the index's weight map, if there is one.
  std::optional<Json> open_folder(const std::filesystem::path& folder);

  std::map<std::string, std::unique_ptr<TensorFile>> files_;
  std::map<std::string, std::shared_ptr<const HeldTensor>, std::less<>> held_;
  Tensors tensors_;
  std::string index_fault_;
};

}  // namespace fulmen
