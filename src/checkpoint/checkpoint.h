#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/shards.h"
#include "formats/weights.h"
#include "fulmen/executor.h"

namespace fulmen {

/// What a release declares about its quantised matrices that their tensors cannot show.
struct Packing {
  /// How a qweight is laid out. GPTQ's first version stores each zero point less one.
  enum class Method : uint8_t { none, awq, gptq, gptq_v2 };

  int64_t fp8_block_rows = 128;
  int64_t fp8_block_columns = 128;
  Method method = Method::none;
  int64_t group = 0;  ///< columns; 0 for a whole row
};

/// An I32 or I64 tensor, in place.
struct Integers {
  std::span<const std::byte> bytes;
  bool wide = true;

  int64_t operator[](int64_t index) const {
    return wide ? read_unaligned<int64_t>(bytes.data(), index) : read_unaligned<int32_t>(bytes.data(), index);
  }
};

/// The tensors of a model folder or a GGUF file, by their published names. Matrices stay in the mapped files where
/// their layout allows, so it must outlive them.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& folder, Packing packing, std::span<const Renaming> renamings = {});
  /// `name` stands for the folder in messages.
  Checkpoint(std::string name, Packing packing, Shards shards);

  /// A module's weight, in any quantiser's layout. What must be rearranged is rearranged on `threads`; without them
  /// the result has the right format and size, but may not be read.
  [[nodiscard]] WeightMatrix matrix(const std::string& module, int64_t rows, int64_t columns,
                                    Executor* threads = nullptr) const;
  /// The same, of a module that holds two matrices of this shape, one above the other.
  [[nodiscard]] std::vector<WeightMatrix> halves(const std::string& module, int64_t rows, int64_t columns,
                                                 Executor* threads) const;
  [[nodiscard]] bool has_matrix(const std::string& module) const;
  /// Views of the matrices in a tensor of shape [stack..., fused * rows, columns], in the order they are stored.
  [[nodiscard]] std::vector<WeightMatrix> matrices(const std::string& name, const std::vector<int64_t>& stack,
                                                   int64_t fused, int64_t rows, int64_t columns) const;
  /// The tensor of exactly this name, which has no other for its scales.
  [[nodiscard]] WeightMatrix plain_matrix(const std::string& name, int64_t rows, int64_t columns) const;
  [[nodiscard]] std::vector<float> vector(const std::string& name, int64_t size) const;
  /// Whether any layer has a bias for that projection. If none has, transformers starts from zeros.
  [[nodiscard]] bool has_bias(const std::string& module) const;
  [[nodiscard]] Integers integers(const std::string& name, int64_t rows, int64_t columns) const;
  [[nodiscard]] bool has(const std::string& name) const { return shards_.find(name) != nullptr; }
  /// `remedy` is one besides checking the download.
  [[noreturn]] void fail_missing(const std::string& name, std::string_view remedy = "") const;
  [[nodiscard]] const Shards::Tensors& tensors() const { return shards_.tensors(); }
  [[nodiscard]] const std::string& folder() const { return folder_; }

  [[nodiscard]] const Packing& packing() const { return packing_; }
  [[nodiscard]] Shards& shards() { return shards_; }
  [[nodiscard]] const Shards& shards() const { return shards_; }
  void check_unchanged() const { shards_.check_unchanged(); }

 private:
  [[nodiscard]] const StoredTensor& find(const std::string& name) const;
  [[nodiscard]] std::span<const std::byte> bytes(const StoredTensor& tensor, const std::vector<int64_t>& shape) const;
  /// The same, of a tensor that must have this dtype.
  [[nodiscard]] const std::byte* data(const std::string& name, std::string_view dtype,
                                      const std::vector<int64_t>& shape) const;
  [[noreturn]] void refuse(const StoredTensor& tensor, std::string_view remedy) const;
  /// Of a tensor that has no other for its scales.
  [[nodiscard]] WeightType plain_type(const StoredTensor& tensor, std::string_view other_dtypes = "") const;

  // In scaled_matrix.cpp
  [[nodiscard]] ScaleType scale_type(const StoredTensor& scales) const;
  /// Gives the first matrix of a stack the scales of the weight `name`. Returns the bytes to the next matrix's.
  int64_t attach_scales(const std::string& name, const std::vector<int64_t>& stack, int64_t fused,
                        WeightMatrix& first) const;

  // In packed_matrix.cpp
  [[nodiscard]] WeightMatrix compressed_matrix(const std::string& module, int64_t rows, int64_t columns,
                                               Executor* threads) const;
  [[nodiscard]] WeightMatrix column_packed_matrix(const std::string& module, int64_t rows, int64_t columns,
                                                  Executor* threads) const;
  /// The columns sorted by the groups that a tensor gives them; none if it is absent, or they are in that order.
  [[nodiscard]] std::vector<int32_t> column_order(const std::string& name, const WeightMatrix& matrix) const;

  std::string folder_;
  Packing packing_;
  Shards shards_;
  std::set<std::string> biased_;  ///< the projections, such as "q_proj", that have a bias in some layer
};

}  // namespace fulmen
