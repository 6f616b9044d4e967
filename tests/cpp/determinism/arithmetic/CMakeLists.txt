# This is a part of the tests, and also a project of its own, which a test builds for another CPU.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(known_answers CXX)
  set(CMAKE_CXX_STANDARD 20)
  find_package(Threads REQUIRED)
  include(../../../../cmake/arithmetic.cmake)
endif()

add_executable(known_answers known_answers.cpp ${samestep_arithmetic_objects})
target_include_directories(known_answers PRIVATE ../../../../csrc)
target_link_libraries(known_answers PRIVATE Threads::Threads)
