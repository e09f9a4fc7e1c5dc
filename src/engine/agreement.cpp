#include "engine/agreement.h"

#include <map>
#include <set>

#include "capture/checksum.h"
#include "distributed/wire.h"

namespace fulmen {
namespace {

constexpr std::string_view kProtocol = "3";
constexpr int64_t kSampledTensors = 1024;
constexpr std::size_t kSampleBytes = 16384;
constexpr std::size_t kMostDifferences = 8;

/// As resolved, so that spellings do not matter, and without those that describe a host.
void add_settings(const EngineSettings& given, EngineSettings settings, Facts& facts) {
  const EngineSettings unset;
  settings.threads = unset.threads;
  settings.host_memory = unset.host_memory;
  settings.gpu_memory = unset.gpu_memory;
  settings.device = settings.device.substr(0, settings.device.find(':'));
  settings.memory_fraction = unset.memory_fraction;
  settings.reserve = unset.reserve;
  settings.reply_memory_bytes = unset.reply_memory_bytes;
  settings.indexer_scratch_bytes = unset.indexer_scratch_bytes;
  settings.attention_config.use_fp4_indexer_cache.reset();
  settings.speculative_config.model.clear();  // only rank 0 runs it
  settings.indexer.clear();                   // its checksum counts
  settings.json_model_override_args.clear();  // the config shows them
  // Unless these are given, they come from the host's memory.
  settings.max_total_tokens = given.max_total_tokens;
  settings.capture_memory_bytes = given.capture_memory_bytes;
  for (const auto& [name, value] : Json::parse(settings.to_json(), "the settings").members()) {
    if (value.present()) facts[name] = value.as_text();
  }
}

std::vector<Facts> gather(Link& link, const Facts& own) {
  WireWriter write;
  for (const auto& [name, value] : own) {
    write(name);
    write(value);
  }
  std::vector<Facts> all;
  for (const std::string& bytes : link.gather(write.bytes)) {
    Facts& facts = all.emplace_back();
    for (WireReader read(bytes); !read.rest().empty();) {
      std::string name;
      read(name);
      read(facts[name]);
    }
  }
  return all;
}

/// For each fact, with the first rank that differs from rank 0.
std::vector<std::string> differences(const Link& link, const std::vector<Facts>& all) {
  std::set<std::string> names;
  for (const Facts& facts : all) {
    for (const auto& [name, value] : facts) names.insert(name);
  }
  std::vector<std::string> found;
  for (const std::string& name : names) {
    const auto value = [&](int rank) { return all[rank].contains(name) ? all[rank].at(name) : "unset"; };
    int rank = 1;
    while (rank < link.size() && value(rank) == value(0)) ++rank;
    if (rank == link.size()) continue;
    found.push_back(
        concat(name, " is ", value(0), " for ", link.name(0), ", but ", value(rank), " for ", link.name(rank)));
  }
  return found;
}

void require_same(Link& link, const Facts& own, std::string_view subject, std::string_view remedy) {
  const std::vector<std::string> found = differences(link, gather(link, own));
  if (found.empty()) return;
  std::string text = concat("the ranks disagree on ", subject, "; ", remedy, ":");
  for (std::size_t i = 0; i < std::min(found.size(), kMostDifferences); ++i) text += "\n  " + found[i];
  if (found.size() > kMostDifferences) text += concat("\n  and ", found.size() - kMostDifferences, " more");
  fail(text);
}

}  // namespace

std::string sample_checksum(const Shards& shards) {
  const int64_t stride = ceil_div(std::ssize(shards.tensors()), kSampledTensors);
  uint32_t sum = 0;
  int64_t number = 0;
  for (const auto& [name, tensor] : shards.tensors()) {
    sum = capture::crc32(name + tensor->dtype + shape_text(tensor->shape), sum);
    if (number++ % stride != 0) continue;
    sum = capture::crc32(
        {reinterpret_cast<const char*>(tensor->bytes.data()), std::min(tensor->bytes.size(), kSampleBytes)}, sum);
  }
  return concat(std::hex, sum);
}

Facts config_facts(const Json& config) {
  Facts facts;
  std::vector<std::pair<std::string, Json>> objects = {{"config.json's ", config}};
  while (!objects.empty()) {
    const auto [prefix, object] = std::move(objects.back());
    objects.pop_back();
    for (const auto& [key, value] : object.members()) {
      if (key.starts_with('_') || key == "transformers_version" || !value.present()) continue;
      if (value.keys().empty()) {
        facts[prefix + key] = value.as_text();
      } else {
        objects.emplace_back(prefix + key + ".", value);
      }
    }
  }
  return facts;
}

void agree_with_other_ranks(Link& link, const std::filesystem::path& folder, Setup& setup) {
  require_same(
      link,
      {{"the version", concat(FULMEN_VERSION, " (protocol ", kProtocol, ")")}, {"the kernel path", setup.info.isa}},
      "how they compute", "install one fulmen everywhere, and set FULMEN_ISA to a path that all hosts have");
  Facts model = config_facts(setup.configured.config);
  model["the weights' checksum"] = sample_checksum(Shards(folder, {}));
  if (const auto& trained = setup.run.model.trained_indexer) model["the indexer's checksum"] = trained->checksum;
  require_same(link, model, "the model", "give every rank the same checkpoint and overrides");
  Facts settings;
  add_settings(setup.given, setup.settings, settings);
  require_same(link, settings, "settings", "give every rank the same flags");

  WireWriter write;
  write(setup.capacity.blocks);
  write(setup.capacity.slots);
  Capacity least = setup.capacity;
  for (const std::string& bytes : link.gather(write.bytes)) {
    WireReader read(bytes);
    Capacity other;
    read(other.blocks);
    read(other.slots);
    least.blocks = std::min(least.blocks, other.blocks);
    least.slots = std::min(least.slots, other.slots);
  }
  setup.limit_caches(least);
}

}  // namespace fulmen
