#include "engine/weights.h"

namespace fulmen {
namespace {

WeightPlaces with_progress(WeightPlaces places, const LoadProgress& progress, int64_t total) {
  if (progress) places.on_quantised = [progress, total](int64_t done) { progress(done, total); };
  return places;
}

}  // namespace

DryRun::DryRun(const Resolved& run, Checkpoint& checkpoint, LayerRange layers, const Tables& lent) {
  MeasuringBackend backend(run.devices.kind);
  WeightLoader weights(run.model, &checkpoint, run.places_on(backend), lent);
  run.configured.family.load(weights, layers);
  placed_bytes = weights.placed_bytes();
  quantised_weights = weights.quantised_weights();
}

Weights::Weights(const Resolved& run, LayerRange layers, Hardware& hardware, std::shared_ptr<Checkpoint> checkpoint,
                 const DryRun& dry_run, const Tables& lent, const LoadProgress& on_quantise)
    : hardware_(hardware),
      checkpoint_(std::move(checkpoint)),
      memory_(hardware.device().allocate(dry_run.placed_bytes)),
      loader_(run.model, checkpoint_.get(),
              with_progress(run.places_on(hardware.device(), hardware.threads(), Arena(memory_.data())), on_quantise,
                            dry_run.quantised_weights),
              lent),
      model_(run.configured.family.load(loader_, layers)) {}

}  // namespace fulmen
