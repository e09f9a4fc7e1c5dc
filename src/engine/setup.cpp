#include "engine/setup.h"

#include "base/host.h"
#include "base/names.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxPageSize = 65536;
/// Lets short-context models batch. Pages take no memory until they are written.
constexpr int64_t kLeastDefaultTokens = 65536;

enum class Activations : uint8_t { automatic, fp32, bf16 };

Activations parse_activations(std::string_view text) {
  constexpr Names<Activations, 6> kNames = {{{{"auto", Activations::automatic},
                                              {"fp32", Activations::fp32},
                                              {"bf16", Activations::bf16},
                                              {"float32", Activations::fp32},
                                              {"float", Activations::fp32},
                                              {"bfloat16", Activations::bf16}}}};
  return kNames.parse("dtype", text);
}

/// Parses a dtype setting, and adds the setting's name to an error.
template <class Dtype>
Dtype resolve_dtype(std::string_view setting, std::string_view text, Dtype automatic,
                    Dtype (*parse)(std::string_view)) {
  try {
    return lower_case(text) == "auto" ? automatic : parse(text);
  } catch (const Error& error) {
    fail(setting, ": ", error.what(), ", auto");
  }
}

CacheLayout resolve_layout(const ModelDescription& model, const EngineSettings& settings) {
  const KvDtype kv = parse_activations(settings.dtype) == Activations::fp32 ? KvDtype::fp32 : KvDtype::bf16;
  return {model, resolve_dtype("kv_cache_dtype", settings.kv_cache_dtype, kv, parse_kv_dtype),
          resolve_dtype("attention_config.indexer_kv_dtype", settings.attention_config.indexer_kv_dtype,
                        model.indexer.default_dtype, parse_key_dtype)};
}

Precision resolve_precision(const ModelDescription& model, const CacheLayout& layout, const EngineSettings& settings) {
  const bool quantised = key_bytes(layout.key_dtype, 32).scales > 0;
  return {parse_activations(settings.dtype) == Activations::bf16,
          settings.indexer_hadamard.value_or(quantised && model.indexer.rotates_when_quantised)};
}

std::vector<int64_t> read_eos_tokens(const fs::path& folder, const Json& config) {
  std::vector<Json> sources = {config};
  std::error_code ignored;
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path, ignored))
    sources.push_back(Json::read(path));
  std::vector<int64_t> tokens;
  for (const Json& source : sources) {
    const Json eos = source["eos_token_id"];
    if (!eos.present()) continue;
    for (const Json& token : eos.is_list() ? eos.list() : std::vector{eos})
      tokens.push_back(token.integer(0, kMaxIndex));
  }
  return tokens;
}

int64_t resolve_chunk_rows(int64_t size) {
  return size == -1 ? kMaxIndex : check_range("chunked_prefill_size (-1 turns chunking off)", size, 1, kMaxIndex);
}

int64_t resolve_pages(const Setup& setup, std::optional<int64_t> max_total_tokens) {
  const int64_t page_bytes = checked_product("a page", setup.page_size, setup.layout.bytes_per_token);
  const int64_t pages_in_memory = usable_memory() / page_bytes;
  int64_t pages = std::min(ceil_div(std::max(setup.context_length, kLeastDefaultTokens), setup.page_size),
                           std::max<int64_t>(pages_in_memory / 2, 1));
  if (max_total_tokens) {
    pages = check_range("max_total_tokens (at least one page)", *max_total_tokens, setup.page_size, kMaxIndex) /
            setup.page_size;
  }
  if (pages > pages_in_memory) {
    fail("a cache of ", pages * setup.page_size, " tokens at ", setup.layout.bytes_per_token,
         " bytes each does not fit in this machine's ", usable_memory(), " bytes; lower max_total_tokens or page_size");
  }
  return pages;
}

}  // namespace

Setup::Setup(const fs::path& folder, const EngineSettings& settings)
    : config(Json::read(folder / "config.json")),
      family(find_family(config)),
      model(family.describe(config, {settings.index_topk, settings.index_keep_first, settings.index_window})),
      layout(resolve_layout(*model, settings)),
      precision(resolve_precision(*model, layout, settings)),
      eos_tokens(read_eos_tokens(folder, config)),
      threads(static_cast<int>(check_range("threads (0 takes all cores)", settings.threads, 0, kMaxThreads))),
      page_size(check_range("page_size", settings.page_size, 1, kMaxPageSize)),
      chunk_rows(resolve_chunk_rows(settings.chunked_prefill_size)),
      context_length(check_range("context_length (at most the model's max_position_embeddings)",
                                 settings.context_length.value_or(model->max_context), 1, model->longest_context())),
      pages(resolve_pages(*this, settings.max_total_tokens)),
      capture_enabled(settings.enable_return_indexer_topk && model->selecting_layers() > 0) {}

EngineInfo Setup::info(const Context& context) const {
  return {.model_type = model->model_type,
          .isa = std::string(context.isa()),
          .dtype = precision.bf16_activations ? "bf16" : "fp32",
          .kv_cache_dtype = std::string(name_of(layout.kv_dtype)),
          .indexer_kv_dtype = std::string(model->selecting_layers() > 0 ? name_of(layout.key_dtype) : ""),
          .threads = context.threads(),
          .vocab_size = model->vocab_size,
          .context_length = context_length,
          .max_total_tokens = pages * page_size,
          .bytes_per_token = layout.bytes_per_token,
          .indexer_bytes_per_token = layout.indexer_bytes_per_token,
          .selecting_layers = model->selecting_layers(),
          .index_topk = model->indexer.topk,
          .index_keep_first = model->indexer.keep_first,
          .index_window = model->indexer.keep_last,
          .expert_layers = model->expert_layers(),
          .experts_per_token = model->experts.per_token,
          .captures_indexer_topk = capture_enabled};
}

void check_model_config(const fs::path& folder, const EngineSettings& settings) { const Setup setup(folder, settings); }

}  // namespace fulmen
