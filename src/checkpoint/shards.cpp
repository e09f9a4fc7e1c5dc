#include "checkpoint/shards.h"

#include <algorithm>
#include <optional>

#include "base/names.h"
#include "base/unmap.h"
#include "checkpoint/gguf.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

std::string published_name(std::string_view stored, std::span<const Renaming> renamings) {
  std::string name(bare_name(stored));
  for (const auto& [saved, published] : renamings) {
    if (const std::size_t at = name.find(saved); at != std::string::npos) name.replace(at, saved.size(), published);
  }
  return name;
}

bool are_equal(const StoredTensor& a, const StoredTensor& b) {
  return a.dtype == b.dtype && a.shape == b.shape && std::ranges::equal(a.bytes, b.bytes);
}

}  // namespace

std::string_view bare_name(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) name.remove_prefix(name.find('.') + 1);
  return name;
}

std::optional<Json> Shards::open_folder(const fs::path& folder) {
  std::optional<Json> weight_map;
  if (is_there(folder / kSingleFile)) {
    files_[std::string(kSingleFile)] = std::make_unique<SafetensorsFile>(folder / kSingleFile);
  } else if (is_there(folder / kShardIndex)) {
    weight_map = Json::read(folder / kShardIndex)["weight_map"];
    for (const auto& [name, entry] : weight_map->members()) {
      const std::string shard = entry.text();
      if (shard.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
        entry.refuse("a shard must be a plain file name in the model's folder");
      }
      std::unique_ptr<TensorFile>& file = files_[shard];
      if (!file && !is_there(folder / shard)) {
        fail(folder.string(), ": the shard ", excerpt(shard), " is missing; download the model again");
      }
      if (!file) file = std::make_unique<SafetensorsFile>(folder / shard);
      if (file->find(name) == nullptr && index_fault_.empty()) {
        index_fault_ = concat(kShardIndex, " puts tensor ", excerpt(name), " in ", shard, ", which does not hold it");
      }
    }
  } else {
    fail(folder.string(), " has neither ", kSingleFile, " nor ", kShardIndex,
         "; fulmen reads only safetensors and GGUF");
  }
  return weight_map;
}

Shards::Shards(const fs::path& folder, std::span<const Renaming> renamings) {
  const bool gguf = is_gguf(folder);
  const std::optional<Json> weight_map = gguf ? std::nullopt : open_folder(folder);
  if (gguf) {
    for (auto& part : open_gguf_parts(folder)) files_.emplace(concat("part ", files_.size() + 1), std::move(part));
  }
  for (const auto& [shard, file] : files_) {
    auto place = tensors_.end();  // names come sorted, so each mostly follows the one before
    for (const auto& [name, tensor] : file->tensors()) {
      place = tensors_.try_emplace(place, published_name(gguf ? name_from_gguf(name) : name, renamings), &tensor);
      const StoredTensor*& earlier = place++->second;
      if (earlier == &tensor) continue;
      // transformers takes the last shard's copy. If the index means another, nobody knows which is right.
      const bool supersedes = weight_map && earlier->name == name && (*weight_map)[name].text_or("") == shard;
      if (!supersedes && !are_equal(*earlier, tensor)) {
        fail(folder.string(), ": tensor ", excerpt(name), " in ", shard, " is also stored as ", excerpt(earlier->name),
             " with other values; remove the stale one");
      }
      earlier = &tensor;
    }
  }
}

Shards::Shards(const Shards& base, std::span<const StoredTensor> fresh, std::span<const Renaming> renamings) {
  for (const StoredTensor& tensor : fresh) {
    check_extent(tensor);
    if (!held_.emplace(published_name(tensor.name, renamings), std::make_shared<HeldTensor>(tensor)).second)
      fail("tensor ", excerpt(tensor.name), " is given twice; give each once");
  }
  held_.insert(base.held_.begin(), base.held_.end());
  for (const auto& [name, held] : held_) {
    held->tensor().read = false;
    tensors_.emplace(name, &held->tensor());
  }
}

void Shards::move_into_memory() {
  std::erase_if(tensors_, [](const auto& entry) { return !entry.second->read; });
  std::erase_if(held_, [&](const auto& entry) { return !tensors_.contains(entry.first); });
  for (auto& [name, tensor] : tensors_) {
    if (held_.contains(name)) continue;
    const std::span<const std::byte> mapped = tensor->bytes;
    tensor = &held_.emplace(name, std::make_shared<HeldTensor>(*tensor)).first->second->tensor();
    release_pages(mapped);
  }
  check_unchanged();
  files_.clear();
}

void Shards::inherit(const Shards& other, std::string_view module) {
  const std::string prefix = concat(bare_name(module), ".");
  if (const auto own = tensors_.lower_bound(prefix); own != tensors_.end() && own->first.starts_with(prefix)) return;
  for (const auto& [name, held] : other.held_) {
    if (!name.starts_with(prefix)) continue;
    held_.emplace(name, held);
    tensors_.emplace(name, &held->tensor());
  }
}

void Shards::drop_superseded(const Shards& base) {
  for (const auto& [name, tensor] : base.tensors_) {
    if (!tensor->read) drop_shared(base, name);
  }
}

void Shards::drop_shared(const Shards& base, std::string_view name) {
  if (find(name) != base.find(name)) return;
  const std::string bare(bare_name(name));
  tensors_.erase(bare);
  held_.erase(bare);
}

std::vector<const TensorFile*> Shards::files() const {
  std::vector<const TensorFile*> all;
  all.reserve(files_.size());
  for (const auto& [name, file] : files_) all.push_back(file.get());
  return all;
}

const StoredTensor* Shards::find(std::string_view name) const {
  const auto found = tensors_.find(bare_name(name));
  return found == tensors_.end() ? nullptr : found->second;
}

void Shards::check_unchanged() const {
  for (const auto& [name, file] : files_) file->check_unchanged();
}

void Shards::drop_unread() {
  std::erase_if(tensors_, [](const auto& entry) { return !entry.second->read; });
  for (auto file = files_.begin(); file != files_.end();) {
    std::map<const std::byte*, std::size_t> kept;
    bool in_use = false;
    for (const auto& [name, tensor] : file->second->tensors()) {
      in_use |= tensor.read;
      if (tensor.read && !tensor.bytes.empty()) kept.emplace(tensor.bytes.data(), tensor.bytes.size());
    }
    if (!in_use) {
      file = files_.erase(file);
      continue;
    }
    const std::span<const std::byte> whole = file++->second->bytes();
    const std::byte* gap = whole.data();
    for (const auto& [first, size] : kept) {
      unmap_within({gap, first});
      gap = first + size;
    }
    unmap_within({gap, whole.data() + whole.size()});
  }
}

}  // namespace fulmen
