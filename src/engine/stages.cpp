#include "engine/stages.h"

#include "checkpoint/gguf.h"
#include "model/linear_indexer.h"
#include "model/unread.h"
#include "plan/draft_run.h"

namespace fulmen {
namespace {

LayerRange layers_of(const StagePlan& stage) { return {stage.first_layer, stage.first_layer + stage.layers}; }

}  // namespace

Stages::Stages(const std::filesystem::path& folder, const Setup& setup, int rank,
               const std::shared_ptr<Executor>& threads, LogSink log, const LoadProgress& on_quantise,
               const KernelSet& kernels)
    : setup_(setup),
      log_(std::move(log)),
      opened_(std::make_shared<Checkpoint>(folder, setup.packing, setup.run.model.names.renamings), setup.run,
              layers_of(setup.plan.stages[rank])),
      main_(setup, setup.run, layers_of(setup.plan.stages[rank]), Context(threads, kernels), log_) {
  const DraftRun* draft = rank == 0 ? setup.run.draft.get() : nullptr;
  if (draft != nullptr) draft_.emplace(setup, draft->run, draft->layers(), Context(threads, kernels), log_);
  if (draft != nullptr && !has_draft_layer()) load_draft_model();
  const Checked checked = std::move(opened_);
  // Only at the start: an update is meant to move the weights.
  if (setup.run.model.trained_indexer) {
    check_indexer_belongs(setup.run.model, *checked.checkpoint, main_.layers(), *threads);
  }
  use(load(checked, nullptr, on_quantise));
}

void Stages::load_draft_model() {
  const DraftRun& draft = *setup_.run.draft;
  const std::filesystem::path folder = setup_.settings.speculative_config.model;
  auto checkpoint = std::make_shared<Checkpoint>(folder, read_packing(draft.configured.config, folder),
                                                 draft.run.model.names.renamings);
  const DryRun dry_run(draft.run, *checkpoint, draft.layers());
  refuse_unread(draft.run.model, *checkpoint, draft.layers());
  this->draft()->use(
      std::make_unique<Weights>(draft.run, draft.layers(), this->draft()->hardware(), checkpoint, dry_run));
}

DryRun Stages::try_draft_layer(Checkpoint& checkpoint) const {
  const DraftRun& draft = *setup_.run.draft;
  if (const std::string name = draft.run.model.names.draft + ".enorm.weight"; !checkpoint.has(name)) {
    fail(checkpoint.folder(), " has no draft (MTP) layer, as tensor ", name,
         " is missing; use a release that keeps it, or set speculative_config.method to ngram");
  }
  return {draft.run, checkpoint, draft.layers(), draft.lent};
}

Stages::Loaded Stages::load(const Checked& checked, const Shards* base, const LoadProgress& on_quantise) {
  const Resolved& run = setup_.run;
  const auto& [checkpoint, dry_run] = checked;
  const std::optional<DryRun> draft_run =
      has_draft_layer() ? std::optional(try_draft_layer(*checkpoint)) : std::nullopt;
  if (base != nullptr) checkpoint->shards().drop_superseded(*base);
  refuse_unread(run.model, *checkpoint, main_.layers());
  if (run.quantization && dry_run.quantised_weights == 0 && log_) {
    log_(LogLevel::warning,
         concat("quantization is ", setup_.settings.quantization, ", but no matrix has more bits than that"));
  }
  // A trainer saves its next weights over these files.
  if (run.updates_weights) checkpoint->shards().move_into_memory();
  Loaded loaded = {
      std::make_unique<Weights>(run, main_.layers(), main_.hardware(), checkpoint, dry_run, Tables(), on_quantise)};
  if (draft_run) {
    loaded.draft_layer = std::make_unique<Weights>(run.draft->run, run.draft->layers(), draft()->hardware(), checkpoint,
                                                   *draft_run, loaded.main->tables());
  }
  if (run.parallel.pipeline > 1) checkpoint->shards().drop_unread();
  return loaded;
}

Stages::Loaded Stages::load(const std::filesystem::path& folder) {
  const ModelDescription& model = setup_.run.model;
  Packing packing = setup_.packing;
  if (std::error_code ignored; is_gguf(folder) || std::filesystem::exists(folder / "config.json", ignored)) {
    const ConfiguredModel next(folder, setup_.given);
    if (const std::string_view part = model.difference(*next.description); !part.empty()) {
      fail(folder.string(), " differs from the running model in ", part,
           "; an update changes only weights, so start another engine for it");
    }
    packing = read_packing(next.config, folder);
  }
  Shards shards(folder, model.names.renamings);
  // transformers saves no draft layer.
  if (has_draft_layer()) shards.inherit(main_.weights().checkpoint().shards(), model.names.draft);
  return load({std::make_shared<Checkpoint>(folder.string(), packing, std::move(shards)), setup_.run, main_.layers()},
              nullptr, {});
}

Stages::Loaded Stages::load(std::span<const StoredTensor> tensors) {
  const ModelDescription& model = setup_.run.model;
  const Checkpoint& base = main_.weights().checkpoint();
  if (model.storage.is_gguf)
    fail("named tensors cannot update a GGUF model, whose layout is its own; give a GGUF file");
  Shards shards(base.shards(), tensors, model.names.renamings);
  const std::string embedding = model.names.embedding + ".weight";
  if (model.tied_head && shards.find(embedding) != base.shards().find(embedding))
    shards.drop_shared(base.shards(), model.names.head + ".weight");
  auto checkpoint = std::make_shared<Checkpoint>("the update", base.packing(), std::move(shards));
  return load({std::move(checkpoint), setup_.run, main_.layers()}, &base.shards(), {});
}

void Stages::use(Loaded loaded) {
  if (loaded.draft_layer) draft()->use(std::move(loaded.draft_layer));
  main_.use(std::move(loaded.main));
}

std::vector<const PagedCache*> Stages::caches() const {
  if (draft_ && has_draft_layer()) return {&main_.cache(), &draft_->cache()};
  return {&main_.cache()};
}

std::vector<Allocation> Stages::allocations() const {
  std::vector<Allocation> blocks = main_.allocations();
  if (!draft_) return blocks;
  for (const Allocation& block : draft_->allocations()) blocks.push_back({"draft " + block.name, block.bytes});
  return blocks;
}

void Stages::copy_slot(SlotCopy copy) const {
  main_.copy_slot(copy);
  if (draft_) draft_->copy_slot(copy);
}

void Stages::check_weights() const {
  main_.check_weights();
  if (draft_ && !has_draft_layer()) draft_->check_weights();
}

}  // namespace fulmen
