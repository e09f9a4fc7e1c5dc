#include "plan/draft_run.h"

#include "base/names.h"

namespace fulmen {
namespace {

PlanSettings settings_for(const Resolved& trunk, const EngineSettings& given) {
  EngineSettings own = given;
  if (trunk.speculation.method == DraftMethod::draft_model) {
    // The others describe the main model.
    own = EngineSettings();
    own.dtype = given.dtype;
    own.device = given.device;
    own.experts_device = given.experts_device;
    // Its rounding cannot change a reply, and on a CPU int8 saves a third of its time.
    const bool rounds = !trunk.quantization && !trunk.devices.is_gpu() && given.dtype == EngineSettings().dtype;
    own.quantization = rounds ? "int8" : given.quantization;
  }
  own.page_size = trunk.format.page_size;
  own.chunked_prefill_size = trunk.step_rows;
  own.threads = trunk.threads;
  own.pipeline_parallel_size = 1;
  own.max_total_tokens.reset();
  own.max_running_requests = trunk.max_running;
  own.enable_return_indexer_topk = own.enable_return_routed_experts = false;
  own.speculative_config = {};
  return {own};
}

ConfiguredModel configure(const Resolved& trunk, const EngineSettings& given, const EngineSettings& own) {
  if (trunk.speculation.method == DraftMethod::mtp) {
    if (!trunk.model.draft) {
      fail("the method mtp needs draft layers, which ", trunk.model.model_type,
           " does not have; set speculative_config.method to ngram or draft_model");
    }
    return {trunk.configured, own};
  }
  try {
    ConfiguredModel draft(given.speculative_config.model, own);
    if (draft.description->cache_kind == CacheKind::compressed)
      fail("DeepSeek V4 cannot draft for another model; use the method mtp");
    return draft;
  } catch (const Error& error) {
    fail("speculative_config.model: ", error.what());
  }
}

const PlanSettings& with_context(PlanSettings& settings, const Resolved& trunk, const ModelDescription& draft) {
  settings.engine.context_length =
      std::min({trunk.context_length, trunk.table_width * trunk.format.page_size, draft.longest_context()});
  return settings;
}

}  // namespace

DraftRun::DraftRun(const Resolved& trunk, const EngineSettings& given)
    : settings(settings_for(trunk, given)),
      configured(configure(trunk, given, settings.engine)),
      run(configured, with_context(settings, trunk, *configured.description), trunk.speculation.tokens) {
  if (!run.model.is_draft) return;
  lent.embedding = {run.model.vocab_size, run.model.hidden_size};
  if (trunk.parallel.pipeline == 1) lent.head = lent.embedding;
}

}  // namespace fulmen
