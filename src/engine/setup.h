#pragma once

#include <filesystem>
#include <memory>

#include "fulmen/engine.h"
#include "memory/cache_layout.h"
#include "model/families.h"

namespace fulmen {

/// A model's config and the user's settings, checked and resolved in one place, before anything is allocated.
struct Setup {
  Setup(const std::filesystem::path& folder, const EngineSettings& settings);

  [[nodiscard]] EngineInfo info(const Context& context) const;

  Json config;
  const Family& family;
  std::unique_ptr<ModelDescription> model;
  CacheLayout layout;
  Precision precision;
  std::vector<int64_t> eos_tokens;
  int threads;
  int64_t page_size;
  int64_t chunk_rows;
  int64_t context_length;
  int64_t pages;
  bool capture_enabled;
};

}  // namespace fulmen
