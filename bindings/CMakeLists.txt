find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS arrays.cpp attention.cpp bench.cpp caches.cpp call.cpp check.cpp
  engine.cpp module.cpp request.cpp select.cpp settings.cpp tensors.cpp trace.cpp)
target_link_libraries(_core PRIVATE fulmen_engine nlohmann_json::nlohmann_json)
target_compile_definitions(_core PRIVATE FULMEN_VERSION="${PROJECT_VERSION}")
fulmen_configure(_core)
fulmen_join_folders(_core bindings)
install(TARGETS _core LIBRARY DESTINATION fulmen)
if(TARGET fulmen_mpi)
  # The extension looks for it beside itself.
  set_target_properties(fulmen_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(_core fulmen_mpi)
  install(TARGETS fulmen_mpi LIBRARY DESTINATION fulmen)
endif()

# stubgen imports the extension, which this Python cannot do if it is sanitized or for another processor.
if(CMAKE_CROSSCOMPILING OR FULMEN_SANITIZE OR CMAKE_CXX_FLAGS MATCHES "-fsanitize"
    OR (CMAKE_OSX_ARCHITECTURES AND NOT CMAKE_HOST_SYSTEM_PROCESSOR IN_LIST CMAKE_OSX_ARCHITECTURES))
  message(STATUS "_core.pyi is left out, as the extension cannot be imported here")
  return()
endif()
if(SKBUILD_STATE STREQUAL "editable")
  # Type checkers look beside the Python sources.
  set(stub ${PROJECT_SOURCE_DIR}/python/fulmen/_core.pyi)
else()
  set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
  install(FILES ${stub} DESTINATION fulmen)
endif()
nanobind_add_stub(core_stub MODULE _core OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_core>
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt DEPENDS _core)
