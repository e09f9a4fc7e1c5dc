#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/mapped_file.h"
#include "base/names.h"
#include "base/sizes.h"

namespace fulmen {

struct StoredTensor {
  std::string dtype;           ///< as the file spells it: "BF16", "F8_E4M3", "Q4_K", ...
  std::vector<int64_t> shape;  ///< the slowest dimension first
  std::span<const std::byte> bytes;
  std::string_view name = {};  ///< as it is stored
  mutable bool read = false;   ///< whether a model has taken it
};

/// A tensor that lies in no file. Checkpoints share it, and none changes it.
class HeldTensor {
 public:
  explicit HeldTensor(const StoredTensor& source)
      : name_(source.name),
        bytes_(source.bytes.begin(), source.bytes.end()),
        tensor_{source.dtype, source.shape, bytes_, name_, source.read} {}
  HeldTensor(const HeldTensor&) = delete;
  HeldTensor& operator=(const HeldTensor&) = delete;
  ~HeldTensor() = default;

  [[nodiscard]] const StoredTensor& tensor() const { return tensor_; }

 private:
  std::string name_;
  std::vector<std::byte> bytes_;
  StoredTensor tensor_;
};

inline std::string shape_text(std::span<const int64_t> shape) {
  std::string text = "[";
  for (const int64_t size : shape) text += concat(text.size() > 1 ? ", " : "", size);
  return excerpt(text) + "]";
}

inline constexpr std::string_view kDownloadAgain = "; the file is truncated or damaged, so download it again";

/// A mapped file whose header has been checked against its size.
class TensorFile {
 public:
  virtual ~TensorFile() = default;

  /// Null if there is none.
  [[nodiscard]] const StoredTensor* find(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
  }
  [[nodiscard]] const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return file_.bytes(); }
  [[nodiscard]] std::string stamp() const { return file_.stamp(); }
  void check_unchanged() const { file_.check_unchanged(); }

 protected:
  explicit TensorFile(const std::filesystem::path& path) : file_(path) {
    if (text().starts_with("version https://git-lfs")) {
      fail(path.string(), " is a Git LFS pointer, not weights; run `git lfs pull`");
    }
  }

  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes().data()), bytes().size()};
  }

  MappedFile file_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace fulmen
