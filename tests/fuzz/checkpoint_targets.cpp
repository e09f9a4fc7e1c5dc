#include <algorithm>
#include <array>
#include <map>

#include "capture/checksum.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "files.h"
#include "fulmen/engine.h"
#include "targets.h"

namespace fulmen::fuzz {
namespace {

using test::TemporaryFolder;

/// An input is a header, this byte and the data; or without it, a whole file.
constexpr char kEndOfHeader = '\xff';

void read_weights(Checkpoint& checkpoint) {
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    capture::crc32({reinterpret_cast<const char*>(tensor->bytes.data()), tensor->bytes.size()});  // touches each byte
  }
  static_cast<void>(checkpoint.vector("norm", 2));
  const WeightMatrix matrix = checkpoint.matrix("m", 2, 32, make_thread_pool(1).get());
  std::array<float, 32> values = {};
  matrix.read(0, 0, 32, values.data());
  checkpoint.shards().drop_unread();
  matrix.read(1, 0, 32, values.data());
}

void run_safetensors(std::string_view input) {
  static const TemporaryFolder folder;
  const std::size_t end = input.find(kEndOfHeader);
  const std::string bytes = end == std::string_view::npos
                                ? std::string(input)
                                : test::safetensors_bytes(std::string(input.substr(0, end)), input.substr(end + 1));
  folder.write("model.safetensors", bytes);
  Checkpoint checkpoint(folder.path, {1, 16});
  std::size_t data_bytes = 0;
  const SafetensorsFile file(folder.path / "model.safetensors");
  for (const auto& [name, tensor] : file.tensors()) data_bytes += tensor.bytes.size();
  require(end == std::string_view::npos || data_bytes == input.size() - end - 1, "the tensors take ", data_bytes);
  read_weights(checkpoint);
}

std::vector<std::string> safetensors_seeds() {
  const auto file = [](const char* type, int columns, int bytes, const char* scale_type, int scales, int scale_bytes) {
    const int end = 4 + bytes + scale_bytes;
    return concat(
        R"({"__metadata__": {"format": "pt"}, "norm": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]},)",
        R"("m.weight": {"dtype": ")", type, R"(", "shape": [2, )", columns, R"(], "data_offsets": [4, )", 4 + bytes,
        R"(]}, "m.scale": {"dtype": ")", scale_type, R"(", "shape": [2, )", scales, R"(], "data_offsets": [)",
        4 + bytes, ", ", end, "]}}", kEndOfHeader, std::string(end, '='));
  };
  return {file("F8_E4M3", 32, 64, "F32", 2, 16), file("I8", 16, 32, "F8_E8M0", 1, 2),
          file("F16", 32, 128, "BF16", 2, 8)};
}

constexpr std::array kFixtures = {"deepseek_v32_fp8", "deepseek_v4", "glm_moe_dsa", "minimax_m3"};

/// For each model_type, a folder with weights of that family.
struct Models {
  Models() {
    test::write_tiny_llama(folders["llama"]);
    for (const char* name : kFixtures) {
      const TemporaryFolder& folder = folders[Json::read(test::fixture(name) / "config.json")["model_type"].text()];
      for (const auto& file : std::filesystem::directory_iterator(test::fixture(name))) {
        if (file.path().filename() != "config.json") create_symlink(file.path(), folder.path / file.path().filename());
      }
    }
  }

  std::map<std::string, TemporaryFolder> folders;
};

/// Plans it, and runs it wherever the weights fit: many keys change no tensor's shape.
void run_config(std::string_view input) {
  static const Models models;
  const std::string type = Json::parse(input, "config.json")["model_type"].text();
  const TemporaryFolder& folder = models.folders.at(models.folders.contains(type) ? type : "llama");
  folder.write("config.json", input);
  constexpr std::array kEngines = {"fulmen", "vllm", "sglang", "trtllm"};
  const uint32_t choice = capture::crc32(input);
  PlanSettings settings = {.deployment = {.engine = kEngines[choice % 4]}};
  if (type != "llama" && choice / 4 % 4 == 0) settings.deployment.mtp_layers = 1;
  if (settings.deployment.engine != "fulmen") settings.set("gpu_memory", "80G");
  require_json(plan_memory(folder.path, settings).to_json());

  EngineSettings small = {.chunked_prefill_size = 4, .threads = 1, .max_total_tokens = 512, .max_running_requests = 1};
  if (type == "llama") small.index_topk = 2;
  small.host_memory = int64_t{256} << 20;
  small.enable_return_indexer_topk = true;
  Engine engine(folder.path, small, {.log = [](LogLevel /*level*/, const std::string& /*line*/) {}});
  engine.generate({.input_ids = {1, 2, 3, 4, 5}, .sampling = {.max_new_tokens = 2}, .return_indexer_topk = true});
}

std::vector<std::string> config_seeds() {
  const TemporaryFolder llama;
  test::write_tiny_llama(llama);
  std::vector<std::string> seeds = {test::read_file(llama.path / "config.json")};
  for (const char* name : kFixtures) seeds.push_back(test::read_file(test::fixture(name) / "config.json"));
  return seeds;
}

}  // namespace

const Target kSafetensors = {"safetensors", run_safetensors, safetensors_seeds};
const Target kConfig = {"config", run_config, config_seeds};

}  // namespace fulmen::fuzz
