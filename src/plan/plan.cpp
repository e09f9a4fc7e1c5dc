#include "fulmen/plan.h"

#include <algorithm>

#include "plan/planner.h"

namespace fulmen {
namespace {

/// The same plan under each pair of dtypes that makes sense for the model.
std::vector<DtypeChoice> compare_dtypes(const ConfiguredModel& configured, PlanSettings settings,
                                        const MemoryPlan& chosen) {
  const auto with = [](std::vector<std::string> names, const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
    return names;
  };
  std::vector<std::string> kv_dtypes = {"bf16", "fp8"};
  if (configured.description->cache_kind != CacheKind::grouped) kv_dtypes.emplace_back("fp8_ds_mla");
  std::vector<std::string> key_dtypes = {"auto"};
  if (!chosen.indexer_kv_dtype.empty()) key_dtypes = with({"bf16", "fp8", "nvfp4", "mxfp4"}, chosen.indexer_kv_dtype);

  std::vector<DtypeChoice> choices;
  for (const std::string& kv_dtype : with(kv_dtypes, chosen.kv_cache_dtype)) {
    for (const std::string& key_dtype : key_dtypes) {
      settings.engine.kv_cache_dtype = kv_dtype;
      settings.engine.attention_config = {key_dtype};
      MemoryPlan plan;
      try {
        const Resolved run(configured, settings);
        plan = make_plan(run, settings, CheckHost::unless_budgeted);
        plan.refusals = run.target.refusals(run.format);
      } catch (const Error& error) {  // the settings suit the chosen pair, and need not suit this one
        choices.push_back({kv_dtype, chosen.indexer_kv_dtype.empty() ? "" : key_dtype, 0, {}, {error.what()}});
        continue;
      }
      if (plan.kv_cache_dtype != kv_dtype) continue;  // the engine stores it as another, which has its own line
      choices.push_back(
          {kv_dtype, plan.indexer_kv_dtype, plan.cache.bytes_per_token, plan.capacity, std::move(plan.refusals)});
    }
  }
  return choices;
}

}  // namespace

MemoryPlan plan_memory(const std::filesystem::path& path, const PlanSettings& settings) {
  const ConfiguredModel configured(path, settings.engine);
  const SpeculativeConfig& drafts = settings.engine.speculative_config;
  const bool is_theirs = asks_for_speculation(drafts) && !Target(settings, *configured.description).is_ours();
  PlanSettings planned = settings;
  planned.deployment.mtp |= is_theirs && asks_for_draft_layers(drafts);
  MemoryPlan plan = make_plan(Resolved(configured, planned), planned, CheckHost::unless_budgeted);
  if (is_theirs) {
    plan.notes.emplace_back(
        "the plan is inexact: of another engine's speculation it counts only the model's own draft layers");
    if (plan.capacity) plan.capacity->exact = false;
  }
  plan.choices = compare_dtypes(configured, planned, plan);
  return plan;
}

}  // namespace fulmen
