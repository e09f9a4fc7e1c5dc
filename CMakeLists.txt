cmake_minimum_required(VERSION 3.25)
project(fulmen VERSION 0.1.0 LANGUAGES CXX)

option(FULMEN_ENGINE "Build fulmen::engine, which needs nlohmann-json" ON)
option(FULMEN_MPI "Build the MPI module, if MPI is found" ON)
option(FULMEN_PYTHON "Build the Python extension" OFF)
option(FULMEN_TESTS "Build the C++ tests and benchmarks" OFF)
option(FULMEN_FUZZ "With FULMEN_TESTS, build the fuzzer, which needs Clang" OFF)
set(FULMEN_SANITIZE OFF CACHE STRING "ON: AddressSanitizer and UndefinedBehaviorSanitizer; thread: ThreadSanitizer")
option(FULMEN_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(cmake/options.cmake)
find_package(Threads REQUIRED)

# The slowest files come first, so that a parallel build ends sooner.
add_library(fulmen_kernels STATIC)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(fulmen_kernels PRIVATE
    src/kernels/avx512/kernels.cpp
    src/kernels/avx2/kernels.cpp
    src/kernels/avx512/kernels_bf16.cpp
    src/kernels/avx2/kernels_vnni.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  target_sources(fulmen_kernels PRIVATE
    src/kernels/neon/kernels.cpp
    src/kernels/neon/kernels_bf16.cpp
    src/kernels/neon/kernels_dot.cpp)
endif()
target_sources(fulmen_kernels PRIVATE
  src/kernels/portable/kernels.cpp
  src/base/atomic_file.cpp
  src/base/host.cpp
  src/base/json_extent.cpp
  src/base/mapped_file.cpp
  src/base/memory.cpp
  src/base/names.cpp
  src/base/placement.cpp
  src/base/quantities.cpp
  src/base/thread_policy.cpp
  src/base/thread_pool.cpp
  src/base/topology.cpp
  src/base/unmap.cpp
  src/formats/key_row.cpp
  src/formats/kv_row.cpp
  src/formats/page_walk.cpp
  src/formats/weights.cpp
  src/kernels/context.cpp
  src/kernels/table.cpp
  src/kernels/reference/kernels.cpp
  src/kernels/reference/select.cpp
  src/indexer/chunks.cpp
  src/indexer/exact_scorer.cpp
  src/indexer/key_cache.cpp
  src/indexer/key_scores.cpp
  src/indexer/panel_walk.cpp
  src/indexer/quantised_query.cpp
  src/indexer/logits.cpp
  src/indexer/panel_logits.cpp
  src/indexer/ragged.cpp
  src/indexer/scores.cpp
  src/indexer/select.cpp
  src/indexer/select_inputs.cpp
  src/indexer/selector.cpp
  src/indexer/top_k.cpp
  src/indexer/work_plan.cpp
  src/ops/attention.cpp
  src/ops/attention_checks.cpp
  src/ops/matmul.cpp
  src/ops/sparse_prefill.cpp
  src/backend/cpu/cpu_backend.cpp
  src/backend/cpu/project.cpp
  src/backend/cpu/rows.cpp
  src/bench/attention_bench.cpp
  src/bench/measure.cpp
  src/bench/random_weights.cpp
  src/bench/select_bench.cpp
  src/bench/weights_bench.cpp)
target_include_directories(fulmen_kernels PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(fulmen_kernels PUBLIC cxx_std_20)
target_link_libraries(fulmen_kernels PUBLIC Threads::Threads)
fulmen_configure(fulmen_kernels)
add_library(fulmen::kernels ALIAS fulmen_kernels)

include(cmake/cuda.cmake)
fulmen_join_folders(fulmen_kernels base bench formats gpu indexer ops)
# GCC lets only a main file give a class members of private types.
set_source_files_properties(src/base/thread_pool.cpp src/engine/engine.cpp src/engine/hardware.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
include(cmake/c_api.cmake)

if(FULMEN_ENGINE)
  include(cmake/json.cmake)
  add_library(fulmen_engine STATIC
    src/base/digest.cpp
    src/base/disk_store.cpp
    src/checkpoint/checkpoint.cpp
    src/checkpoint/gguf.cpp
    src/checkpoint/gguf_names.cpp
    src/checkpoint/json.cpp
    src/checkpoint/members.cpp
    src/checkpoint/packed_matrix.cpp
    src/checkpoint/safetensors.cpp
    src/checkpoint/scaled_matrix.cpp
    src/checkpoint/shards.cpp
    src/check/case.cpp
    src/check/case_file.cpp
    src/check/function_check.cpp
    src/check/hard_data.cpp
    src/check/judge.cpp
    src/check/kernel_check.cpp
    src/check/kernel_trials.cpp
    src/check/select_suite.cpp
    src/check/shrink.cpp
    src/check/top_k_suite.cpp
    src/settings/attention_config.cpp
    src/settings/declarations.cpp
    src/settings/settings.cpp
    src/settings/speculation.cpp
    src/family/block_sparse.cpp
    src/family/compressed.cpp
    src/family/description.cpp
    src/family/gguf_config.cpp
    src/family/latent.cpp
    src/family/llama.cpp
    src/family/module_formats.cpp
    src/family/packing.cpp
    src/family/rope_spec.cpp
    src/family/trained_indexer.cpp
    src/family/weight_sizes.cpp
    src/family/weight_storage.cpp
    src/capture/block.cpp
    src/capture/checksum.cpp
    src/capture/diff.cpp
    src/capture/encoder.cpp
    src/capture/file.cpp
    src/capture/import.cpp
    src/capture/join.cpp
    src/capture/reader.cpp
    src/capture/sample.cpp
    src/capture/selection_codec.cpp
    src/capture/shape.cpp
    src/capture/source.cpp
    src/capture/subset.cpp
    src/capture/summary.cpp
    src/capture/trace.cpp
    src/capture/trace_batch.cpp
    src/memory/cache_layout.cpp
    src/memory/paged_cache.cpp
    src/model/attend.cpp
    src/model/block_sparse_attention.cpp
    src/model/compressed_attention.cpp
    src/model/compressor.cpp
    src/model/decoder.cpp
    src/model/derived_indexer.cpp
    src/model/draft_input.cpp
    src/model/experts.cpp
    src/model/families.cpp
    src/model/hyper_decoder.cpp
    src/model/latent_attention.cpp
    src/model/linear_indexer.cpp
    src/model/llama_attention.cpp
    src/model/pass.cpp
    src/model/quantise_weights.cpp
    src/model/selection.cpp
    src/model/step_inputs.cpp
    src/model/unread.cpp
    src/model/weight_loader.cpp
    src/model/window.cpp
    src/plan/capacity.cpp
    src/plan/devices.cpp
    src/plan/draft_run.cpp
    src/plan/engines.cpp
    src/plan/findings.cpp
    src/plan/parallel.cpp
    src/plan/plan.cpp
    src/plan/plan_json.cpp
    src/plan/planner.cpp
    src/plan/refusals.cpp
    src/plan/resolved.cpp
    src/plan/sglang_fraction.cpp
    src/plan/sglang_pools.cpp
    src/plan/stage_sizes.cpp
    src/plan/step_memory.cpp
    src/plan/stored_weights.cpp
    src/plan/vllm_pool.cpp
    src/distributed/link.cpp
    src/distributed/mpi_loader.cpp
    src/distributed/ranks.cpp
    src/engine/agreement.cpp
    src/engine/batch.cpp
    src/engine/capture.cpp
    src/engine/choice_recorder.cpp
    src/engine/draft_policy.cpp
    src/engine/drafter.cpp
    src/engine/engine.cpp
    src/engine/hardware.cpp
    src/engine/layer_drafter.cpp
    src/engine/model_drafter.cpp
    src/engine/ngram_drafter.cpp
    src/engine/pipeline.cpp
    src/engine/prefix_cache.cpp
    src/engine/prefix_identity.cpp
    src/engine/replay.cpp
    src/engine/sampler.cpp
    src/engine/saved_prefixes.cpp
    src/engine/scheduler.cpp
    src/engine/scheduler_drafts.cpp
    src/engine/sequence.cpp
    src/engine/setup.cpp
    src/engine/small_model_drafter.cpp
    src/engine/stage.cpp
    src/engine/stages.cpp
    src/engine/weights.cpp)
  target_link_libraries(fulmen_engine PUBLIC fulmen_kernels
    PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ${CMAKE_DL_LIBS})
  set_source_files_properties(src/engine/agreement.cpp src/engine/prefix_identity.cpp
    PROPERTIES COMPILE_DEFINITIONS FULMEN_VERSION="${PROJECT_VERSION}")
  fulmen_configure(fulmen_engine)
  fulmen_precompile(fulmen_engine)
  fulmen_join_folders(fulmen_engine base capture check checkpoint cpu cuda distributed engine memory model plan settings)
  # A run resolves its draft's run, one level deep. Joined, clang-tidy reports that recursion from inside the C++ library.
  set_source_files_properties(src/plan/draft_run.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  add_library(fulmen::engine ALIAS fulmen_engine)
  include(cmake/mpi.cmake)
endif()

include(cmake/install.cmake)

if(FULMEN_PYTHON)
  add_subdirectory(bindings)
endif()

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(tests/cuda EXCLUDE_FROM_ALL)
endif()

if(FULMEN_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
