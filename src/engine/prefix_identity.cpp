#include "engine/prefix_identity.h"

#include <cstring>

#include "engine/agreement.h"
#include "fulmen/gpu.h"

namespace fulmen {
namespace {

/// It must grow whenever a kernel's rounding or a cache's layout changes within one release.
constexpr int kArithmetic = 1;

class StageContents final : public SavedPrefixes::Contents {
 public:
  explicit StageContents(std::vector<const PagedCache*> caches) : caches_(std::move(caches)) {}

  [[nodiscard]] int64_t bytes(CachePart part) const override {
    int64_t total = 0;
    for (const PagedCache* cache : caches_) total += cache->bytes(part);
    return total;
  }
  void download(CachePart part, int32_t number, std::byte* host) const override {
    for (const PagedCache* cache : caches_)
      cache->download(part, number, std::exchange(host, host + cache->bytes(part)));
  }
  void upload(CachePart part, int32_t number, const std::byte* host) const override {
    for (const PagedCache* cache : caches_) cache->upload(part, number, std::exchange(host, host + cache->bytes(part)));
  }

 private:
  std::vector<const PagedCache*> caches_;
};

Digest hash_tensors(const Checkpoint& checkpoint, Executor& threads) {
  const std::vector<std::pair<std::string, const StoredTensor*>> tensors(checkpoint.tensors().begin(),
                                                                         checkpoint.tensors().end());
  std::vector<uint64_t> hashes(tensors.size());
  threads.run(std::ssize(tensors), [&](int64_t i, int /*worker*/) { hashes[i] = fast_hash(tensors[i].second->bytes); });
  checkpoint.check_unchanged();
  std::string text;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    text +=
        concat(tensors[i].first, " ", tensors[i].second->dtype, shape_text(tensors[i].second->shape), hashes[i], "\n");
  }
  return sha256(text);
}

/// Reading a large model takes minutes, so the result is kept for as long as its files stay untouched.
Digest hash_weights(const Checkpoint& checkpoint, DiskStore& disk, Executor& threads) {
  if (!checkpoint.shards().is_mapped()) return hash_tensors(checkpoint, threads);
  std::string stamps = "the weights in";
  for (const TensorFile* file : checkpoint.shards().files()) stamps += concat("\n", file->stamp());
  Digest digest = {};
  if (std::vector<std::byte> kept; disk.read(sha256(stamps), sizeof(digest), kept) && kept.size() == sizeof(digest)) {
    std::memcpy(digest.data(), kept.data(), sizeof(digest));
    disk.renew(sha256(stamps));
  } else {
    digest = hash_tensors(checkpoint, threads);
    disk.write(sha256(stamps), std::as_bytes(std::span(digest)));
  }
  return digest;
}

}  // namespace

Digest identify(const Setup& setup, const Checkpoint& checkpoint, DiskStore& disk, Executor& threads) {
  const Resolved& run = setup.run;
  const EngineInfo& info = setup.info;
  const ModelOps& kernels = *choose_kernels("").model;
  const Packing& packing = checkpoint.packing();
  std::string text;
  const auto add = [&](const auto&... values) { ((text += concat(values, "\n")), ...); };
  add(FULMEN_VERSION, kArithmetic, to_hex(hash_weights(checkpoint, disk, threads)));
  add(packing.fp8_block_rows, packing.fp8_block_columns, static_cast<int>(packing.method), packing.group);
  for (const auto& [name, value] : config_facts(setup.configured.config)) add(name, value);
  add(info.isa, kernels.matmul_bf16 != nullptr, kernels.matmul_int8 != nullptr);
  add(run.devices.is_gpu() ? Gpu(run.devices.gpu).name() : "cpu", run.devices.experts_on_host);
  add(info.dtype, run.precision.int8_inputs, lower_case(setup.settings.quantization), info.kv_cache_dtype);
  add(info.indexer_kv_dtype, run.precision.hadamard, info.index_topk, info.index_keep_first, info.index_window);
  add(run.model.trained_indexer ? run.model.trained_indexer->checksum : "");
  add(run.format.page_size, run.hands_on_states(), setup.plan.cache.bytes_per_request);
  return sha256(text);
}

std::unique_ptr<SavedPrefixes> open_saved_prefixes(const Setup& setup, const Stages& stages, Executor& threads,
                                                   const LogSink& log) {
  const EngineSettings& settings = setup.settings;
  if (settings.prefix_cache_dir.empty()) return nullptr;
  auto contents = std::make_unique<StageContents>(stages.caches());
  const int64_t least = DiskStore::bytes_on_disk(contents->bytes(CachePart::page)) +
                        DiskStore::bytes_on_disk(contents->bytes(CachePart::slot));
  const int64_t limit = check_range("prefix_cache_dir_bytes (at least one page)",
                                    settings.prefix_cache_dir_bytes.value_or(0), least, kMostBytes);
  DiskStore disk(std::filesystem::path(settings.prefix_cache_dir) / "prefixes", limit,
                 [log](const std::string& line) { log(LogLevel::warning, "prefix_cache_dir: " + line); });
  auto saved = std::make_unique<SavedPrefixes>(setup, std::move(disk), std::move(contents));
  saved->set_identity(identify(setup, stages.main().weights().checkpoint(), saved->disk(), threads));
  return saved;
}

}  // namespace fulmen
