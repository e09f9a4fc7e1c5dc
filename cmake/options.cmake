if(FULMEN_SANITIZE STREQUAL "thread")
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
elseif(FULMEN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()

# Gives one of the project's own targets its private headers and compiler flags.
function(fulmen_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # Scores are defined without contraction, and logits must not depend on what the compiler fuses.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi
    -Wno-missing-field-initializers $<$<BOOL:${FULMEN_WERROR}>:-Werror>)
endfunction()

# Compiles the target's files in each of these folders as one, so that they instantiate their templates once. Private
# names must then differ within a folder. -DCMAKE_UNITY_BUILD=OFF keeps the files apart.
function(fulmen_join_folders target)
  if(DEFINED CMAKE_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
    UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH path)
    cmake_path(GET path FILENAME folder)
    if(folder IN_LIST ARGN)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
endfunction()

# For a target of many small files, which spend two fifths of their time on these. ccache could not store the results.
function(fulmen_precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE <algorithm> <array> <cmath> <filesystem> <functional> <map> <memory>
      <optional> <span> <sstream> <string> <vector> ${ARGN})
  endif()
endfunction()
