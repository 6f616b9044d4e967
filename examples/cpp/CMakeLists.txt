# Outside this repository, start with project() and find_package(samestep REQUIRED).
add_library(idx OBJECT idx.cpp)
target_include_directories(idx PUBLIC .)
find_package(ZLIB QUIET)
if(ZLIB_FOUND)
  target_compile_definitions(idx PRIVATE WITH_ZLIB)
  target_link_libraries(idx PUBLIC ZLIB::ZLIB)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE samestep::samestep idx)
