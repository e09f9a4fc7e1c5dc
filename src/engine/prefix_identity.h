#pragma once

#include "engine/saved_prefixes.h"
#include "engine/stages.h"

namespace fulmen {

/// The saved prefixes of these stages, which must outlive them; null without prefix_cache_dir.
std::unique_ptr<SavedPrefixes> open_saved_prefixes(const Setup& setup, const Stages& stages, Executor& threads,
                                                   const LogSink& log);

/// A hash of every weight, the config, and the settings and kernels that decide a cached row's bits.
Digest identify(const Setup& setup, const Checkpoint& checkpoint, DiskStore& disk, Executor& threads);

}  // namespace fulmen
