if(CMAKE_CROSSCOMPILING)
  set(FULMEN_GOOGLETEST /usr/src/googletest CACHE PATH "GoogleTest's source, for a cross build")
  set(BUILD_GMOCK OFF)
  add_subdirectory(${FULMEN_GOOGLETEST} googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0)
else()
  find_package(GTest REQUIRED)
endif()

# One process, so that all paths share each generated case and its oracle's answer.
function(fulmen_test name)
  add_executable(fulmen_${name}_tests ${ARGN})
  target_link_libraries(fulmen_${name}_tests PRIVATE fulmen::kernels GTest::gtest_main)
  fulmen_configure(fulmen_${name}_tests)
  fulmen_precompile(fulmen_${name}_tests <gtest/gtest.h>)
  fulmen_join_folders(fulmen_${name}_tests engine kernels)
  # Optimising the tests further takes longer than it saves.
  target_compile_options(fulmen_${name}_tests PRIVATE $<$<CONFIG:Release>:-O1>)
  add_test(NAME ${name} COMMAND fulmen_${name}_tests)
endfunction()

# These test what an instruction set supplies.
set(path_tests
  kernels/emulated_path.cpp
  ${PROJECT_SOURCE_DIR}/src/check/hard_data.cpp
  kernels/attention_test.cpp
  kernels/matmul_test.cpp
  kernels/oracle.cpp
  kernels/screen_test.cpp
  kernels/select_test.cpp
  kernels/support.cpp
  kernels/top_k_test.cpp)
# Optimising its unrolled 16-lane loops takes minutes, far longer than running them plainly.
set_source_files_properties(kernels/emulated_path.cpp PROPERTIES COMPILE_OPTIONS -Og SKIP_PRECOMPILE_HEADERS ON)

if(CMAKE_CROSSCOMPILING)
  # The native build tests that path.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/src/kernels/portable/kernels.cpp
    TARGET_DIRECTORY fulmen_kernels PROPERTIES COMPILE_OPTIONS -Og)
  fulmen_test(path ${path_tests})
  return()
endif()

fulmen_test(kernel ${path_tests}
  kernels/allocations.cpp
  kernels/bookkeeping_test.cpp
  kernels/c_api_test.cpp
  kernels/chunks_test.cpp
  kernels/context_test.cpp
  kernels/formats_test.cpp
  kernels/logits_test.cpp
  kernels/select_scratch_test.cpp)
target_link_libraries(fulmen_kernel_tests PRIVATE fulmen::c)

if(FULMEN_ENGINE)
  add_subdirectory(engine)
endif()
