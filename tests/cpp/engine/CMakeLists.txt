add_library(fulmen_test_files OBJECT files.cpp)
target_compile_definitions(fulmen_test_files PRIVATE FULMEN_CHECKPOINTS="${PROJECT_SOURCE_DIR}/tests/checkpoints")
target_include_directories(fulmen_test_files INTERFACE .)
target_link_libraries(fulmen_test_files PUBLIC fulmen_engine nlohmann_json::nlohmann_json)
fulmen_configure(fulmen_test_files)

add_subdirectory(${PROJECT_SOURCE_DIR}/tests/fuzz fuzz)

# Every test in these runs several threads.
set(threaded_tests engine_test.cpp pipeline_test.cpp support.cpp)
if(FULMEN_SANITIZE STREQUAL "thread")
  fulmen_test(thread ${threaded_tests} ../kernels/context_test.cpp ../kernels/emulated_path.cpp ../kernels/oracle.cpp
    ../kernels/support.cpp)
  target_link_libraries(fulmen_thread_tests PRIVATE fulmen_test_files)
endif()

fulmen_test(engine ${threaded_tests} check_test.cpp disk_store_test.cpp draft_policy_test.cpp failing_new.cpp
  fuzz_test.cpp host_test.cpp loading_test.cpp model_test.cpp out_of_memory_test.cpp placement_test.cpp replay_test.cpp
  scheduler_model_test.cpp scheduling_test.cpp speculation_test.cpp trace_codec_test.cpp trace_edit_test.cpp
  trace_file_test.cpp)
target_link_libraries(fulmen_engine_tests PRIVATE fulmen_test_files fulmen_fuzz_targets)
# In two halves, as under the sanitizers they take twice as long as the kernels' tests.
add_test(NAME engine_rest COMMAND fulmen_engine_tests)
set_tests_properties(engine PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=0")
set_tests_properties(engine_rest PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=1")

add_executable(fulmen_layer_bench ${PROJECT_SOURCE_DIR}/bench/layer/main.cpp)
target_link_libraries(fulmen_layer_bench PRIVATE fulmen_engine nlohmann_json::nlohmann_json)
fulmen_configure(fulmen_layer_bench)
