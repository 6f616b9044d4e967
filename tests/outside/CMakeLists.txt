cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

find_package(samestep REQUIRED)
add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE samestep::samestep)
