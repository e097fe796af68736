# The CUDA library. Python loads it only when there is a GPU, and it then registers its back ends.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER OR NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  message(STATUS "No nvcc, or a torch without CUDA: building for the CPU only")
  return()
endif()
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# CMake before 3.25.2 does not know how to ask nvcc for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS
  csrc/kernels/cuda/*.cu csrc/kernels/cuda/*.cpp csrc/ops/cuda/*.cpp)
add_library(minite_cuda SHARED ${cuda_sources})
target_link_libraries(minite_cuda PRIVATE minite_core c10_cuda torch_cuda CUDA::cudart)
install(TARGETS minite_cuda LIBRARY DESTINATION minite/lib)
