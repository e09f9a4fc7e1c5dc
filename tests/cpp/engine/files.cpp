#include "files.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "base/sizes.h"

namespace fulmen::test {

namespace fs = std::filesystem;

fs::path fixture(const std::string& name) { return fs::path(FULMEN_CHECKPOINTS) / name; }

TemporaryFolder::TemporaryFolder() {
  do {
    path = fs::temp_directory_path() / concat("fulmen-test-", std::random_device()());
  } while (!fs::create_directory(path));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

void TemporaryFolder::write(const std::string& name, std::string_view contents) const {
  std::ofstream(path / name, std::ios::binary) << contents;
}

std::string read_file(const fs::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

std::string safetensors_bytes(const std::string& header, std::string_view data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)).append(header).append(data);
}

void write_tiny_llama(const TemporaryFolder& folder, unsigned seed) {
  folder.write("config.json", R"({"model_type": "llama", "vocab_size": 264, "hidden_size": 36, "intermediate_size": 50,
      "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10, "num_hidden_layers": 2,
      "max_position_embeddings": 256, "tie_word_embeddings": true})");
  std::mt19937 random(seed);
  nlohmann::json header;
  std::string data;
  const auto add = [&](const std::string& module, const std::vector<int64_t>& shape) {
    const std::size_t begin = data.size();
    const bool is_matrix = shape.size() == 2;
    for (int64_t i = 0; i < shape[0] * (is_matrix ? shape[1] : 1); ++i) {
      const float value = static_cast<float>(random() % 2001) / 2000 + (is_matrix ? -0.5F : 0.5F);
      data.append(reinterpret_cast<const char*>(&value), sizeof(value));
    }
    header[module + ".weight"] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {begin, data.size()}}};
  };
  add("model.embed_tokens", {264, 36});
  add("model.norm", {36});
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    add(layer + "input_layernorm", {36});
    add(layer + "post_attention_layernorm", {36});
    add(layer + "self_attn.q_proj", {60, 36});
    add(layer + "self_attn.k_proj", {20, 36});
    add(layer + "self_attn.v_proj", {20, 36});
    add(layer + "self_attn.o_proj", {36, 60});
    add(layer + "mlp.gate_proj", {50, 36});
    add(layer + "mlp.up_proj", {50, 36});
    add(layer + "mlp.down_proj", {36, 50});
  }
  // The format does not promise alignment, so the data starts at an odd byte.
  std::string text = header.dump();
  text.resize(text.size() | 1, ' ');
  folder.write("model.safetensors", safetensors_bytes(text, data));
}

}  // namespace fulmen::test
