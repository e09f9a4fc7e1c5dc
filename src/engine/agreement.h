#pragma once

#include "distributed/link.h"
#include "engine/setup.h"

namespace fulmen {

/// What two processes must have alike, as text by name.
using Facts = std::map<std::string, std::string>;

/// Without the keys that say only where and by what it was saved.
Facts config_facts(const Json& config);
/// Of every tensor's name, type and shape, and the start of evenly spaced ones. Reading all of them could take an hour.
std::string sample_checksum(const Shards& shards);

/// Every rank calls it. It throws on all of them, naming each difference, unless they have one model and one set of
/// settings. Then it fits the setup's caches to the rank with the least room.
void agree_with_other_ranks(Link& link, const std::filesystem::path& folder, Setup& setup);

}  // namespace fulmen
