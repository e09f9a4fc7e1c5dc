#include "family/trained_indexer.h"

#include <cmath>
#include <cstring>

#include "base/digest.h"
#include "base/quantities.h"
#include "checkpoint/safetensors.h"
#include "family/description.h"

namespace fulmen {
namespace {

constexpr std::string_view kRemedy = "; make it again with `fulmen train-indexer`";

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : file_(path), path_(path.string()) {
    if (text("format") != "fulmen-indexer")
      fail(path_, " is not an indexer; give a file that `fulmen train-indexer` has finished");
    if (text("version") != "1")
      fail(path_, " is an indexer of version ", excerpt(text("version")),
           ", and this fulmen reads version 1; upgrade it");
  }

  [[nodiscard]] const SafetensorsFile& file() const { return file_; }
  [[nodiscard]] std::string text(const std::string& key) const {
    return file_.metadata.contains(key) ? file_.metadata.at(key) : "";
  }
  [[nodiscard]] int64_t number(const std::string& key, int64_t least, int64_t most) const {
    const std::string name = concat(key, " in ", path_);
    return check_range(name, parse_count(name, text(key)), least, most);
  }

  [[nodiscard]] TrainedIndexer::Map map(const std::string& module, int64_t outputs) const {
    const StoredTensor& weight = tensor(module + ".weight", "BF16", 2, outputs);
    return {weight.shape[1], values<uint16_t>(weight), values<float>(tensor(module + ".bias", "F32", 1, outputs))};
  }

  [[nodiscard]] const StoredTensor& tensor(const std::string& name, std::string_view dtype, std::size_t rank,
                                           int64_t rows) const {
    const StoredTensor* found = file_.find(name);
    if (found == nullptr || found->dtype != dtype || found->shape.size() != rank || found->shape[0] != rows ||
        found->bytes.empty())
      fail(path_, " has no ", dtype, " tensor ", name, " with ", rows, " rows", kRemedy);
    found->read = true;
    return *found;
  }

  template <class T>
  [[nodiscard]] std::vector<T> values(const StoredTensor& tensor) const {
    std::vector<T> result(tensor.bytes.size() / sizeof(T));
    std::memcpy(result.data(), tensor.bytes.data(), tensor.bytes.size());
    const auto is_finite = [](T value) {
      if constexpr (std::is_same_v<T, uint16_t>) {
        return std::isfinite(from_bf16(value));
      } else {
        return std::isfinite(value);
      }
    };
    if (!std::ranges::all_of(result, is_finite)) fail(path_, ": tensor ", tensor.name, " is not finite", kRemedy);
    return result;
  }

 private:
  SafetensorsFile file_;
  std::string path_;
};

}  // namespace

TrainedIndexer::TrainedIndexer(const std::filesystem::path& file) : path(file.string()) {
  const Reader reader(file);
  model_name = excerpt(reader.text("model"));
  checksum = concat(std::hex, fast_hash(reader.file().bytes()));
  topk = reader.number("index_topk", 1, kMaxTopK);
  keep_first = reader.number("index_keep_first", 0, topk);
  keep_last = reader.number("index_window", 0, topk - keep_first);
  heads = reader.number("index_n_heads", 1, kMaxDim);
  dim = reader.number("index_head_dim", 1, kMaxDim);
  const std::string pattern = reader.text("index_topk_pattern");
  if (pattern.find('F') >= pattern.find('S') || pattern.find_first_not_of("FSD") != std::string::npos)
    fail(path, " has the index_topk_pattern '", excerpt(pattern),
         "', which must be F, S or D for each layer, with an F before any S", kRemedy);
  for (const char role : pattern) {
    const std::string module = concat("layers.", layers.size(), ".");
    Layer& layer = layers.emplace_back();
    layer.probes = reader.values<float>(reader.tensor(module + "probes", "F32", 2, 3));
    layer.is_dense = role == 'D';
    if (role != 'F') continue;
    layer.keys = reader.map(module + "wk", dim);
    layer.queries = reader.map(module + "wq", heads * dim);
    layer.head_weights = reader.map(module + "weights_proj", heads);
  }
  for (const auto& [name, tensor] : reader.file().tensors()) {
    if (!tensor.read) fail(path, ": tensor ", excerpt(name), " has no use", kRemedy);
  }
  reader.file().check_unchanged();
}

void TrainedIndexer::refuse_model(std::string_view how) const {
  fail("the indexer ", path, " was trained for ", model_name, ", and this model ", how,
       "; train one for it with `fulmen train-indexer`");
}

}  // namespace fulmen
