# Compiles the portable kernels' arithmetic once for each instruction set that the target CPU may have,
# and lists the objects in samestep_arithmetic_objects. It needs no torch.

set(_samestep_arithmetic "${CMAKE_CURRENT_LIST_DIR}/../csrc/determinism/kernels/arithmetic")

# samestep_add_arithmetic(NAME LANES FLAGS...) makes the object library arithmetic_NAME.
function(samestep_add_arithmetic name lanes)
  add_library(arithmetic_${name} OBJECT "${_samestep_arithmetic}/width.cpp")
  target_include_directories(arithmetic_${name} PRIVATE "${_samestep_arithmetic}/../../..")
  target_compile_definitions(arithmetic_${name} PRIVATE NDEBUG SAMESTEP_WIDTH=${name}
                             SAMESTEP_NAMESPACE=with_${name} SAMESTEP_LANES=${lanes})
  # The compiler must not fuse anything by itself. Vectors never cross to other objects, so how they
  # would be passed does not matter.
  target_compile_options(arithmetic_${name} PRIVATE -O2 -ffp-contract=off -fno-fast-math
                         -fno-math-errno -Wno-psabi ${ARGN})
endfunction()

add_library(arithmetic_shared OBJECT "${_samestep_arithmetic}/shared.cpp")
target_include_directories(arithmetic_shared PRIVATE "${_samestep_arithmetic}/../../..")
target_compile_definitions(arithmetic_shared PRIVATE NDEBUG)
target_compile_options(arithmetic_shared PRIVATE -O3)
samestep_add_arithmetic(plain 4)
set(samestep_widths plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  samestep_add_arithmetic(fma3 4 -mfma)
  samestep_add_arithmetic(avx2 8 -mavx2 -mfma)
  samestep_add_arithmetic(avx512 16 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
  list(APPEND samestep_widths fma3 avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  samestep_add_arithmetic(neon 4 -DSAMESTEP_NEON)
  list(APPEND samestep_widths neon)
endif()

set(samestep_arithmetic_objects $<TARGET_OBJECTS:arithmetic_shared>)
foreach(_width IN LISTS samestep_widths)
  list(APPEND samestep_arithmetic_objects $<TARGET_OBJECTS:arithmetic_${_width}>)
endforeach()
