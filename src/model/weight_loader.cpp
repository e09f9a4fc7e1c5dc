#include "model/weight_loader.h"

#include "backend/measuring.h"
#include "base/unmap.h"
#include "model/quantise_weights.h"

namespace fulmen {

template <class T>
const T* WeightLoader::keep(std::deque<std::vector<T>>& kept, std::vector<T> values, int64_t count) {
  Backend& backend = places_.backend;
  const T* array = nullptr;
  if (backend.shares_host_memory()) {
    array = kept.emplace_back(std::move(values)).data();
  } else {
    T* target = places_.memory.take<T>(count);
    backend.upload(target, values.data(), static_cast<int64_t>(values.size() * sizeof(T)));
    backend.wait();
    array = target;
  }
  return array != nullptr ? array : reinterpret_cast<const T*>(MeasuringBackend::nowhere());
}

void WeightLoader::count(Storage storage, int64_t elements) {
  if (storage.kind == Storage::Kind::float32) return sizes_.floats(storage.split, elements);
  sizes_.plain(storage.split, elements);
}

/// The format that the config promises, without any values.
WeightMatrix WeightLoader::described(std::string_view module, Storage storage, int64_t rows, int64_t columns) const {
  const WeightStorage& formats = model_.storage;
  MatrixFormat format = formats.format_of(module, storage.split == Split::experts);
  if (storage.kind != Storage::Kind::usual) format = {storage.kind == kFloat32.kind ? 32 : 8 * formats.plain_bytes};
  const WeightType small = format.is_integer ? WeightType::int4 : WeightType::fp4;
  const WeightType byte = format.is_integer ? WeightType::int8 : WeightType::fp8;
  return {.type = format.bits <= 4    ? small
                  : format.bits <= 8  ? byte
                  : format.bits == 16 ? WeightType::bf16
                                      : WeightType::fp32,
          .rows = rows,
          .columns = columns,
          .block_rows = format.block_rows,
          .block_columns = format.block_columns,
          .scale_type = format.is_integer            ? ScaleType::fp16
                        : format.block_columns == 16 ? ScaleType::e4m3
                                                     : ScaleType::e8m0,
          .zeros = format.has_zeros ? reinterpret_cast<const uint8_t*>(MeasuringBackend::nowhere()) : nullptr};
}

WeightMatrix WeightLoader::stored(const std::string& module, Storage storage, int64_t rows, int64_t columns) const {
  if (checkpoint_ == nullptr) return described(module, storage, rows, columns);
  return checkpoint_->matrix(module, rows, columns, rearranging_threads());
}

WeightMatrix WeightLoader::take(WeightMatrix matrix, const std::string& module, Storage storage, int64_t copies) {
  const int64_t elements = checked_product("the model", matrix.rows * matrix.columns, copies);
  const std::optional<WeightType> type = places_.quantization;
  const bool is_usual = storage.kind == Storage::Kind::usual;
  // An error in the indexer would change which tokens are attended to.
  const bool narrows = type && is_usual && module.find(".index") == std::string::npos && can_narrow(matrix, *type);
  if (narrows) {
    const WeightMatrix wide = matrix;
    matrix = places_.measures ? WeightMatrix{.type = *type, .rows = matrix.rows, .columns = matrix.columns}
                              : quantise_weights(matrix, *type, places_.threads, module);
    if (!places_.measures && !wide.owner && checkpoint_->shards().is_mapped())
      release_pages({wide.data, wide.row(wide.rows)});
    quantised_ += elements;
    if (places_.on_quantised) places_.on_quantised(quantised_);
  }
  if (narrows || checkpoint_ != nullptr) {
    sizes_.add(storage.split, elements, checked_product("the model", matrix.bytes(), copies));
  } else if (is_usual) {
    sizes_.matrix(module, storage.split, matrix.rows, matrix.columns, copies);
  } else {
    count(storage, elements);
  }
  const bool on_host = places_.backend.shares_host_memory() || (experts_on_host() && storage.split == Split::experts);
  if (on_host && (narrows || matrix.order != nullptr || has(module + ".qweight"))) copied_ += matrix.bytes() * copies;
  return matrix;
}

Matrix WeightLoader::read(const std::string& module, int64_t outputs, int64_t inputs, Storage storage) {
  return {outputs, inputs, 1, {take(stored(module, storage, outputs, inputs), module, storage)}};
}

Linear WeightLoader::place(Matrix matrix) {
  // transformers saves a shared expert of no width as empty tensors.
  if (matrix.outputs * matrix.inputs > 0)
    places_.backend.place(matrix, places_.bf16_activations, places_.memory, places_.threads);
  if (!places_.backend.shares_host_memory()) matrix.stored.clear();  // which frees any that were rearranged
  return {std::move(matrix)};
}

Linear WeightLoader::heads(const std::string& name, int64_t count, int64_t outputs, int64_t inputs) {
  Matrix matrix = {outputs, inputs, count, checkpoint_->matrices(name, {count}, 1, outputs, inputs)};
  for (WeightMatrix& head : matrix.stored) head = take(head, name, {Split::heads});
  return place(std::move(matrix));
}

Linear WeightLoader::linear(const std::string& module, int64_t outputs, int64_t inputs, Storage storage,
                            bool has_bias) {
  Linear result = place(read(module, outputs, inputs, storage));
  // A bias is divided with the outputs. A projection back to the residual divides its inputs instead.
  const bool returns = module.ends_with("o_proj");
  if (has_bias) result.bias = bias(module, outputs, returns ? Split::none : storage.split);
  return result;
}

Linear WeightLoader::exact_linear(const std::string& name, int64_t outputs, int64_t inputs) {
  Matrix matrix = {.outputs = outputs, .inputs = inputs, .keeps_precision = true};
  matrix.stored = {take(checkpoint_ == nullptr ? described(name, kFloat32, outputs, inputs)
                                               : checkpoint_->plain_matrix(name, outputs, inputs),
                        name, kFloat32)};
  return place(std::move(matrix));
}

Linear WeightLoader::given(const WeightMatrix& matrix, std::vector<float> bias) {
  sizes_.add(Split::none, 0, matrix.bytes() + 4 * matrix.rows);
  Linear result = place({matrix.rows, matrix.columns, 1, {matrix}});
  result.bias = keep(floats_, std::move(bias), matrix.rows);
  return result;
}

void WeightLoader::take_halves(const std::string& module, const std::vector<int64_t>& stack, Split split,
                               std::span<Matrix> banks) {
  const int64_t rows = banks[0].outputs;
  const int64_t columns = banks[0].inputs;
  const std::vector<WeightMatrix> halves = stack.empty()
                                               ? checkpoint_->halves(module, rows, columns, rearranging_threads())
                                               : checkpoint_->matrices(module, stack, 2, rows, columns);
  for (std::size_t i = 0; i < halves.size(); ++i) banks[i % 2].stored.push_back(take(halves[i], module, {split}));
}

MlpWeights WeightLoader::mlp(const std::string& module, int64_t width, const MlpNames& names, bool has_bias) {
  const int64_t hidden = model_.hidden_size;
  const auto load = [&](std::string_view name, int64_t outputs, int64_t inputs) {
    return linear(concat(module, ".", name), outputs, inputs, {Split::mlp}, has_bias);
  };
  MlpWeights weights;
  if (const std::string fused = module + ".gate_up_proj"; has_matrix(fused)) {
    std::array<Matrix, 2> halves = {{{width, hidden}, {width, hidden}}};
    take_halves(fused, {}, Split::mlp, halves);
    weights.gate = place(std::move(halves[0]));
    weights.up = place(std::move(halves[1]));
  } else {
    weights.gate = load(names[0], width, hidden);
    weights.up = load(names[1], width, hidden);
  }
  weights.down = load(names[2], hidden, width);
  return weights;
}

MlpWeights WeightLoader::routed_experts(const std::string& module) {
  const int64_t hidden = model_.hidden_size;
  const int64_t width = model_.experts.width;
  const int64_t experts = model_.experts.count;
  constexpr Storage kRouted = {Split::experts};
  std::array<Matrix, 3> banks = {{{width, hidden, experts}, {width, hidden, experts}, {hidden, width, experts}}};
  if (has(module + ".gate_up_proj")) take_halves(module + ".gate_up_proj", {experts}, kRouted.split, banks);
  while (std::ssize(banks[0].stored) < experts) {
    const std::string fused = concat(module, ".", banks[0].stored.size(), ".gate_up_proj");
    if (!has_matrix(fused)) break;
    take_halves(fused, {}, kRouted.split, banks);
  }
  const auto load = [&](std::size_t which) {
    Matrix& bank = banks[which];
    if (const std::string stack = concat(module, ".", kProjections[which]); bank.stored.empty() && has(stack)) {
      bank.stored = checkpoint_->matrices(stack, {experts}, 1, bank.outputs, bank.inputs);
      for (WeightMatrix& expert : bank.stored) expert = take(expert, stack, kRouted);
    }
    // Without a checkpoint the first stands for all.
    const int64_t copies = checkpoint_ == nullptr ? experts : 1;
    while (std::ssize(bank.stored) * copies < experts) {
      const std::string name = concat(module, ".", bank.stored.size(), ".", model_.names.routed[which]);
      bank.stored.push_back(take(stored(name, kRouted, bank.outputs, bank.inputs), name, kRouted, copies));
    }
    return experts_on_host() ? Linear{std::move(bank)} : place(std::move(bank));
  };
  return {load(0), load(1), load(2)};
}

Matrix WeightLoader::table(const std::string& module) {
  if (table_ && table_->first == module) return table_->second;
  const Storage storage = {module == model_.names.embedding ? Split::embedding : Split::head, kUnquantised.kind};
  return table_.emplace(module, linear(module, model_.vocab_size, model_.hidden_size, storage).matrix).second;
}

Matrix WeightLoader::embedding() {
  if (tables_.embedding) return *tables_.embedding;
  const TensorNames& names = model_.names;
  const bool borrows = model_.tied_head && !has_matrix(names.embedding) && has_matrix(names.head);
  return tables_.embedding.emplace(table(borrows ? names.head : names.embedding));
}

Linear WeightLoader::head() {
  if (tables_.head) return {*tables_.head};
  const TensorNames& names = model_.names;
  const bool is_stored = checkpoint_ == nullptr ? !model_.tied_head : has_matrix(names.head);
  if (!is_stored && !model_.tied_head) {
    checkpoint_->fail_missing(names.head + ".weight", "set tie_word_embeddings if the embedding is also the head");
  }
  return {tables_.head.emplace(table(is_stored ? names.head : names.embedding))};
}

const float* WeightLoader::vector(const std::string& name, int64_t size, Storage storage, float offset) {
  count(storage, size);
  std::vector<float> values;
  if (checkpoint_ != nullptr) values = checkpoint_->vector(name, size);
  for (float& value : values) value += offset;
  return keep(floats_, std::move(values), size);
}

const float* WeightLoader::zeros(int64_t size) { return keep(floats_, std::vector<float>(size), size); }

const float* WeightLoader::bias(const std::string& module, int64_t size, Split split) {
  if (checkpoint_ != nullptr && !checkpoint_->has_bias(module)) return nullptr;
  return vector(module + ".bias", size, {split});
}

Tensor WeightLoader::float_table(const std::string& name, int64_t rows, int64_t columns) {
  count(kFloat32, rows * columns);
  std::vector<float> values;
  if (checkpoint_ != nullptr) {
    const WeightMatrix table = checkpoint_->plain_matrix(name, rows, columns);
    values.resize(rows * columns);
    for (int64_t row = 0; row < rows; ++row) table.read(row, 0, columns, &values[row * columns]);
  }
  return {const_cast<float*>(keep(floats_, std::move(values), rows * columns)), rows, columns, columns};
}

const int32_t* WeightLoader::expert_table(const std::string& name) {
  const int64_t size = model_.vocab_size * model_.experts.per_token;
  count(kFloat32, 2 * size);  // releases have 64-bit numbers
  std::vector<int32_t> values;
  if (checkpoint_ != nullptr) {
    const Integers table = checkpoint_->integers(name, model_.vocab_size, model_.experts.per_token);
    const std::string entry = "an entry of " + name;
    for (int64_t i = 0; i < size; ++i) {
      values.push_back(static_cast<int32_t>(check_range(entry, table[i], 0, model_.experts.count - 1)));
    }
  }
  return keep(integers_, std::move(values), size);
}

const float* WeightLoader::rope_frequencies(std::vector<float> values) {
  const int64_t pairs = std::ssize(values);
  if (const std::string name = "rope_freqs.weight"; has(name)) {
    std::ranges::transform(values, checkpoint_->vector(name, pairs), values.begin(), std::divides());
  }
  return keep(floats_, std::move(values), pairs);
}

}  // namespace fulmen
