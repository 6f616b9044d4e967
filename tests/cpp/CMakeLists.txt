if(SAMESTEP_GTEST_SOURCE)
  set(INSTALL_GTEST OFF)
  set(BUILD_GMOCK OFF)
  add_subdirectory("${SAMESTEP_GTEST_SOURCE}" googletest EXCLUDE_FROM_ALL)
  set(gtest gtest)
else()
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    message(FATAL_ERROR "GoogleTest was not found. Install libgtest-dev, or pass its source: "
                        "make test GTEST_SOURCE=FOLDER")
  endif()
  set(gtest GTest::gtest)
endif()

# What needs no torch builds quickly, and may test internals.
file(GLOB sources CONFIGURE_DEPENDS plain/*.cpp)
add_executable(samestep_plain_tests ${sources})
target_include_directories(samestep_plain_tests PRIVATE .)
target_link_libraries(samestep_plain_tests PRIVATE samestep_plain idx ${gtest} Threads::Threads)

# The rest sees only the public headers. Optimizing it would triple its build time.
file(GLOB sources CONFIGURE_DEPENDS with_torch/*.cpp)
add_executable(samestep_tests ${sources})
add_executable(soak_trainer soak_trainer.cpp)
foreach(target IN ITEMS samestep_tests soak_trainer)
  target_include_directories(${target} PRIVATE .)
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE samestep::samestep ${gtest} Threads::Threads)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS ../fuzz/*.cpp)
add_library(fuzz_targets OBJECT ${sources})
target_link_libraries(fuzz_targets PRIVATE samestep_internal idx)

# test_install.py builds this one. Here it only gets a compile command, for clang-tidy.
add_library(outside OBJECT EXCLUDE_FROM_ALL ../outside/main.cpp)
target_link_libraries(outside PRIVATE samestep::samestep)
