cmake_minimum_required(VERSION 3.22)

file(STRINGS pyproject.toml _version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" _version "${_version}")
project(samestep VERSION ${_version} LANGUAGES CXX)

set(SAMESTEP_PYTHON "" CACHE FILEPATH "A Python whose torch to build with")
set(SAMESTEP_NCCL AUTO CACHE STRING "The NCCL backend: AUTO, ON (or fail) or OFF")
set(SAMESTEP_SANITIZE "" CACHE STRING "A list of sanitizers, such as address;undefined")
set(SAMESTEP_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, where it is not installed")
option(SAMESTEP_EXAMPLES "Build the example trainer" OFF)
option(SAMESTEP_TESTS "Build the tests and the example trainer" OFF)
option(SAMESTEP_GTEST_REQUIRED "Without GoogleTest, fail rather than leave its tests out" ON)
option(SAMESTEP_BENCHMARKS "Build the benchmarks" OFF)
option(SAMESTEP_UNITY "Compile each folder as one file, since torch's headers take the time" ON)
option(SAMESTEP_INSTALL "Have cmake --install install samestep" ${PROJECT_IS_TOP_LEVEL})
option(SAMESTEP_PORTABLE "Serve every CPU and CUDA build of this minor version of torch" OFF)
set(SAMESTEP_TORCH_BESIDE "../torch" CACHE STRING "Where torch may lie, seen from the install prefix")
option(SAMESTEP_WERROR "Treat warnings as errors" $ENV{SAMESTEP_WERROR})

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
# A parent project that chose no build type still gets an optimized samestep.
add_compile_options($<$<CONFIG:>:-O2>)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

if(SAMESTEP_PYTHON)
  execute_process(COMMAND "${SAMESTEP_PYTHON}" "${PROJECT_SOURCE_DIR}/cmake/locate_torch.py"
                  OUTPUT_VARIABLE samestep_torch_hints OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT samestep_torch_hints samestep_torch_version)
endif()
set(samestep_cpu_only ${SAMESTEP_PORTABLE})
include(cmake/samestep-torch.cmake)
if(NOT SAMESTEP_TORCH_ROOT)
  message(FATAL_ERROR "LibTorch was not found. Pass -DSAMESTEP_PYTHON=(a Python that has torch), or "
                      "-DCMAKE_PREFIX_PATH=(an unpacked LibTorch archive).")
elseif(samestep_torch_release VERSION_LESS 2.11)
  message(FATAL_ERROR "samestep needs torch 2.11 or later; got ${samestep_torch_release}. Upgrade torch.")
elseif(NOT samestep_torch_version)
  set(samestep_torch_version ${samestep_torch_release})
endif()
# An upgrade of torch in place must rebuild everything that records its version.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${SAMESTEP_TORCH_ROOT}/lib/libc10.so")
message(STATUS "samestep: torch ${samestep_torch_version} in ${SAMESTEP_TORCH_ROOT}")
# A portable library must not record a path or a build of the torch that it was compiled with.
if(SAMESTEP_PORTABLE)
  set(samestep_exact_version "")
  set(samestep_exact_root "")
else()
  set(samestep_exact_version "${samestep_torch_version}")
  set(samestep_exact_root "${SAMESTEP_TORCH_ROOT}")
endif()

# torch's own copy comes first, since its headers would shadow any other.
find_path(SAMESTEP_FMT_INCLUDE fmt/format.h HINTS "${samestep_torch_include}" NO_CMAKE_PATH)
if(NOT SAMESTEP_FMT_INCLUDE)
  message(FATAL_ERROR "fmt was not found. Install it (Debian: libfmt-dev; conda: fmt).")
endif()
find_package(Threads REQUIRED)
include(cmake/nccl.cmake)

add_compile_options(-Wall -Wextra $<$<BOOL:${SAMESTEP_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # g++ 12 and 13 raise these inside libstdc++'s string and optional.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
endif()
if(SAMESTEP_SANITIZE)
  list(JOIN SAMESTEP_SANITIZE "," _sanitizers)
  add_compile_options(-fsanitize=${_sanitizers} -fno-sanitize-recover=all -g1 -Og $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${_sanitizers})
endif()

# What code behind the public headers is compiled with. A fused multiply-add would change bits, and
# RecordFunction's layout follows NDEBUG, with which torch is built.
add_library(samestep_internal INTERFACE)
target_include_directories(samestep_internal INTERFACE include csrc)
target_include_directories(samestep_internal SYSTEM INTERFACE "${SAMESTEP_FMT_INCLUDE}")
target_compile_definitions(samestep_internal INTERFACE FMT_HEADER_ONLY NDEBUG
                           SAMESTEP_VERSION="${PROJECT_VERSION}")
target_compile_options(samestep_internal INTERFACE -ffp-contract=off)

# The part that needs no torch. Tests and fuzzers link it directly.
file(GLOB samestep_plain_sources CONFIGURE_DEPENDS csrc/order/*.cpp csrc/determinism/trace/*_diff.cpp)
foreach(_name IN ITEMS base/error base/hash base/launch base/memory base/record data/text/packing
                       data/text/token_formats data/text/token_layout
                       determinism/trace/trace_reader train/checkpoint/entry_file)
  list(APPEND samestep_plain_sources "${PROJECT_SOURCE_DIR}/csrc/${_name}.cpp")
endforeach()
add_library(samestep_plain OBJECT ${samestep_plain_sources})
target_link_libraries(samestep_plain PUBLIC samestep_internal)
set_source_files_properties(csrc/base/hash.cpp csrc/order/permutation.cpp csrc/order/torch_order.cpp
                            csrc/data/text/token_layout.cpp csrc/data/text/packed_rows.cpp
                            csrc/train/reduce/tree_sum.cpp csrc/train/reduce/clip.cpp PROPERTIES COMPILE_OPTIONS -O3)

include(cmake/arithmetic.cmake)

file(GLOB_RECURSE _sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER _sources EXCLUDE REGEX "/csrc/determinism/kernels/arithmetic/")
list(REMOVE_ITEM _sources ${samestep_plain_sources})
list(FILTER _sources EXCLUDE REGEX "nccl\\.cpp$")
add_library(samestep_objects OBJECT ${_sources} ${samestep_nccl_source})
target_link_libraries(samestep_objects PUBLIC samestep_internal samestep::torch)
target_compile_definitions(samestep_objects PRIVATE AT_PER_OPERATOR_HEADERS)
set_target_properties(samestep_objects PROPERTIES UNITY_BUILD ${SAMESTEP_UNITY} UNITY_BUILD_MODE GROUP
                                                  UNITY_BUILD_RELOCATABLE ON)
foreach(_source IN LISTS _sources)
  get_filename_component(_folder "${_source}" DIRECTORY)
  get_filename_component(_folder "${_folder}" NAME)
  set_source_files_properties("${_source}" PROPERTIES UNITY_GROUP ${_folder})
endforeach()
set_source_files_properties(csrc/determinism/settings.cpp PROPERTIES
                            COMPILE_DEFINITIONS SAMESTEP_TORCH_VERSION="${samestep_exact_version}")
set_source_files_properties(csrc/distributed/gloo.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO
                            INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/third_party")

add_library(samestep SHARED $<TARGET_OBJECTS:samestep_plain> $<TARGET_OBJECTS:samestep_objects>
                            ${samestep_arithmetic_objects})
add_library(samestep::samestep ALIAS samestep)
target_include_directories(samestep PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:include>)
target_link_libraries(samestep PUBLIC samestep::torch PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(samestep PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
                    $<$<NOT:$<BOOL:${SAMESTEP_SANITIZE}>>:LINKER:--no-undefined>)
set_target_properties(samestep PROPERTIES LINK_DEPENDS "${PROJECT_SOURCE_DIR}/cmake/exports.map"
                      INSTALL_RPATH "$ORIGIN/../${SAMESTEP_TORCH_BESIDE}/lib")
if(samestep_exact_root)
  set_property(TARGET samestep APPEND PROPERTY INSTALL_RPATH "${samestep_exact_root}/lib")
endif()

include(CMakePackageConfigHelpers)
configure_file(cmake/samestep-config.cmake.in samestep-config.cmake @ONLY)
write_basic_package_version_file(samestep-config-version.cmake COMPATIBILITY AnyNewerVersion)
file(CONFIGURE OUTPUT torch-version.txt CONTENT "${samestep_torch_version}\n")
if(SAMESTEP_INSTALL)
  install(TARGETS samestep EXPORT samestep-targets LIBRARY DESTINATION lib)
  install(DIRECTORY include/samestep DESTINATION include)
  install(EXPORT samestep-targets NAMESPACE samestep:: DESTINATION lib/cmake/samestep)
  install(FILES cmake/samestep-torch.cmake "${PROJECT_BINARY_DIR}/samestep-config.cmake"
                "${PROJECT_BINARY_DIR}/samestep-config-version.cmake"
                "${PROJECT_BINARY_DIR}/torch-version.txt" DESTINATION lib/cmake/samestep)
endif()

if(SAMESTEP_EXAMPLES OR SAMESTEP_TESTS)
  add_subdirectory(examples/cpp)
endif()
if(SAMESTEP_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(SAMESTEP_BENCHMARKS)
  add_subdirectory(benchmarks/cpp)
endif()
