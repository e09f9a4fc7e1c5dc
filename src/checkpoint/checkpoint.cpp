#include "checkpoint/checkpoint.h"

#include <algorithm>

namespace fulmen {
namespace {

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }
std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, Packing packing, std::span<const Renaming> renamings)
    : Checkpoint(folder.string(), packing, Shards(folder, renamings)) {}

Checkpoint::Checkpoint(std::string name, Packing packing, Shards shards)
    : folder_(std::move(name)), packing_(packing), shards_(std::move(shards)) {
  for (const auto& [key, tensor] : tensors()) {
    if (key.starts_with("layers.") && key.ends_with(".bias")) biased_.insert(last_part(module_of(key)));
  }
}

void Checkpoint::fail_missing(const std::string& name, std::string_view remedy) const {
  const std::string& fault = shards_.index_fault();
  fail(folder_, ": tensor ", name, " is missing", fault.empty() ? "" : ", and ", fault,
       "; check that the weights are complete and belong to this config.json", remedy.empty() ? "" : ", or ", remedy);
}

const StoredTensor& Checkpoint::find(const std::string& name) const {
  if (const StoredTensor* tensor = shards_.find(name)) return *tensor;
  fail_missing(name);
}

std::span<const std::byte> Checkpoint::bytes(const StoredTensor& tensor, const std::vector<int64_t>& shape) const {
  if (tensor.shape != shape) {
    fail(folder_, ": tensor ", excerpt(tensor.name), " has shape ", shape_text(tensor.shape),
         ", but config.json calls for ", shape_text(shape));
  }
  tensor.read = true;
  return tensor.bytes;
}

const std::byte* Checkpoint::data(const std::string& name, std::string_view dtype,
                                  const std::vector<int64_t>& shape) const {
  const StoredTensor& tensor = find(name);
  if (tensor.dtype != dtype) refuse(tensor, concat("it must be ", dtype));
  return bytes(tensor, shape).data();
}

void Checkpoint::refuse(const StoredTensor& tensor, std::string_view remedy) const {
  fail(folder_, ": tensor ", excerpt(tensor.name), " is ", tensor.dtype, " ", shape_text(tensor.shape), "; ", remedy);
}

WeightType Checkpoint::plain_type(const StoredTensor& tensor, std::string_view other_dtypes) const {
  const auto format = std::ranges::find(kWeightFormats, tensor.dtype, &WeightFormat::name);
  if (format != kWeightFormats.end()) return static_cast<WeightType>(format - kWeightFormats.begin());
  fail(folder_, ": tensor ", excerpt(tensor.name), " is ", tensor.dtype, "; it must be BF16, F16", other_dtypes,
       " or F32");
}

bool Checkpoint::has_matrix(const std::string& module) const {
  return has(module + ".weight") || has(module + ".weight_packed") || has(module + ".qweight");
}

WeightMatrix Checkpoint::matrix(const std::string& module, int64_t rows, int64_t columns, Executor* threads) const {
  return has(module + ".qweight") ? column_packed_matrix(module, rows, columns, threads)
                                  : compressed_matrix(module, rows, columns, threads);
}

std::vector<WeightMatrix> Checkpoint::halves(const std::string& module, int64_t rows, int64_t columns,
                                             Executor* threads) const {
  // FP8's blocks start afresh in the second half.
  if (const StoredTensor* tensor = shards_.find(module + ".weight"); tensor != nullptr && tensor->dtype == "F8_E4M3") {
    return matrices(module + ".weight", {}, 2, rows, columns);
  }
  WeightMatrix first = matrix(module, 2 * rows, columns, threads);
  first.rows = rows;
  WeightMatrix second = first;
  second.data = first.row(rows);
  if (first.scales != nullptr) second.scales = first.row_scales(rows);
  if (first.zeros != nullptr && threads != nullptr) second.zeros += rows / first.block_rows * first.row_blocks();
  return {first, second};
}

WeightMatrix Checkpoint::plain_matrix(const std::string& name, int64_t rows, int64_t columns) const {
  const StoredTensor& tensor = find(name);
  const WeightType type = plain_type(tensor);
  return {bytes(tensor, {rows, columns}).data(), type, rows, columns};
}

std::vector<float> Checkpoint::vector(const std::string& name, int64_t size) const {
  const StoredTensor& tensor = find(name);
  const WeightType type = plain_type(tensor);
  const WeightMatrix row = {bytes(tensor, {size}).data(), type, 1, size};
  std::vector<float> values(size);
  row.read(0, 0, size, values.data());
  return values;
}

bool Checkpoint::has_bias(const std::string& module) const { return biased_.contains(last_part(module)); }

Integers Checkpoint::integers(const std::string& name, int64_t rows, int64_t columns) const {
  const StoredTensor& tensor = find(name);
  if (tensor.dtype != "I64" && tensor.dtype != "I32") {
    fail(folder_, ": tensor ", excerpt(tensor.name), " is ", tensor.dtype, "; it must be I64 or I32");
  }
  return {bytes(tensor, {rows, columns}), tensor.dtype == "I64"};
}

}  // namespace fulmen
