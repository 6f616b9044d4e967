# Chooses the source file behind make_nccl(), and sets samestep_nccl_source and its includes.
set(samestep_nccl_source csrc/distributed/no_nccl.cpp)
set(_missing "")
if(NOT SAMESTEP_NCCL STREQUAL "AUTO" AND NOT SAMESTEP_NCCL)
  set(_missing "SAMESTEP_NCCL is off")
elseif(NOT EXISTS "${SAMESTEP_TORCH_ROOT}/lib/libtorch_cuda.so")
  set(_missing "this LibTorch has no CUDA")
else()
  find_package(CUDAToolkit QUIET)
  # The wheel's own header matches the NCCL that torch loads.
  find_path(SAMESTEP_NCCL_INCLUDE nccl.h HINTS "${SAMESTEP_TORCH_ROOT}/../nvidia/nccl/include"
            "${samestep_torch_include}" ${CUDAToolkit_INCLUDE_DIRS})
  if(NOT CUDAToolkit_FOUND)
    set(_missing "there is no CUDA toolkit")
  elseif(NOT SAMESTEP_NCCL_INCLUDE)
    set(_missing "there is no nccl.h (Debian: libnccl-dev)")
  endif()
endif()

if(NOT _missing)
  set(samestep_nccl_source csrc/distributed/nccl.cpp)
  set_source_files_properties(${samestep_nccl_source} PROPERTIES
    COMPILE_DEFINITIONS USE_C10D_NCCL
    COMPILE_OPTIONS "-isystem${SAMESTEP_NCCL_INCLUDE}")
  foreach(_folder IN LISTS CUDAToolkit_INCLUDE_DIRS)
    set_property(SOURCE ${samestep_nccl_source} APPEND PROPERTY COMPILE_OPTIONS "-isystem${_folder}")
  endforeach()
  message(STATUS "samestep: with the NCCL backend")
elseif(SAMESTEP_NCCL AND NOT SAMESTEP_NCCL STREQUAL "AUTO")
  message(FATAL_ERROR "SAMESTEP_NCCL is on, but ${_missing}. Install it, or set SAMESTEP_NCCL=AUTO.")
else()
  message(STATUS "samestep: without the NCCL backend, since ${_missing}")
endif()
