#include "checkpoint/checkpoint.h"

#include "checkpoint/json.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;

std::vector<float> widen(const WeightMatrix& matrix) {
  std::vector<float> values(matrix.rows * matrix.columns);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = matrix.at(0, i);
  return values;
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder, Fp8Blocks blocks) : folder_(folder.string()), blocks_(blocks) {
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (is_there(single)) {
    const SafetensorsFile& file = files_.try_emplace(single.string(), single).first->second;
    for (const auto& [name, tensor] : file.tensors()) tensors_.emplace(name, &tensor);
    return;
  }
  if (!is_there(index)) {
    fail(folder_, " has neither model.safetensors nor model.safetensors.index.json; fulmen reads only safetensors");
  }
  for (const auto& [name, entry] : Json::read(index)["weight_map"].members()) {
    const std::string shard = entry.text();
    if (shard.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
      entry.refuse("a shard must be a plain file name in the model's folder");
    }
    if (!files_.contains(shard) && !is_there(folder / shard)) {
      fail(folder_, ": the shard ", shard, " is missing; download the model again");
    }
    const Tensor* tensor = files_.try_emplace(shard, folder / shard).first->second.find(name);
    if (tensor == nullptr) fail(index.string(), " puts tensor ", name, " in ", shard, ", which does not hold it");
    tensors_.emplace(name, tensor);
  }
}

WeightMatrix Checkpoint::view(const std::string& name, const std::vector<int64_t>& shape, bool allow_fp8) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    fail(folder_, ": tensor ", name, " is missing; check that the weights are complete and belong to this config.json");
  }
  const Tensor& tensor = *found->second;
  WeightMatrix matrix = {tensor.bytes.data(), WeightType::fp32, shape.size() == 2 ? shape[0] : 1, shape.back()};
  if (tensor.dtype == "BF16") {
    matrix.type = WeightType::bf16;
  } else if (tensor.dtype == "F16") {
    matrix.type = WeightType::fp16;
  } else if (tensor.dtype == "F8_E4M3" && allow_fp8) {
    matrix.type = WeightType::fp8;
  } else if (tensor.dtype != "F32") {
    fail(folder_, ": tensor ", name, " is ", tensor.dtype, "; it must be BF16, F16", allow_fp8 ? ", F8_E4M3" : "",
         " or F32");
  }
  if (tensor.shape != shape) {
    fail(folder_, ": tensor ", name, " has shape ", shape_text(tensor.shape), ", but config.json calls for ",
         shape_text(shape));
  }
  return matrix;
}

WeightMatrix Checkpoint::matrix(const std::string& module, int64_t rows, int64_t columns) {
  WeightMatrix matrix = view(module + ".weight", {rows, columns}, true);
  if (matrix.type != WeightType::fp8) return matrix;
  const WeightMatrix scales =
      view(module + ".weight_scale_inv", {ceil_div(rows, blocks_.rows), ceil_div(columns, blocks_.columns)}, false);
  matrix.scales = scales.type == WeightType::fp32
                      ? scales.data
                      : reinterpret_cast<const std::byte*>(widened_scales_.emplace_back(widen(scales)).data());
  matrix.block_rows = blocks_.rows;
  matrix.block_columns = blocks_.columns;
  return matrix;
}

std::vector<float> Checkpoint::vector(const std::string& name, int64_t size) const {
  return widen(view(name, {size}, false));
}

}  // namespace fulmen
