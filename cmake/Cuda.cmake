# The CUDA library. Python loads it only when there is a GPU, and it then registers its back ends.
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER OR NOT EXISTS ${TORCH_ROOT}/lib/libtorch_cuda.so)
  message(STATUS "No nvcc, or a torch without CUDA: building for the CPU only")
  return()
endif()

# Unless CMAKE_CUDA_ARCHITECTURES or the variable CUDAARCHS names others, build for this machine's
# cards. Without one, build for Hopper, with PTX that later cards compile as they load it.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  foreach(capability IN LISTS capabilities)
    if(capability VERSION_GREATER_EQUAL 8.0)
      string(REPLACE "." "" architecture ${capability})
      list(APPEND architectures ${architecture}-real)
    endif()
  endforeach()
  if(NOT architectures)
    set(architectures 90)
  endif()
  list(REMOVE_DUPLICATES architectures)
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
# CMake before 3.25.2 does not know how to ask nvcc for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS
  csrc/kernels/cuda/*.cu csrc/kernels/cuda/*.cpp csrc/ops/cuda/*.cpp)

# Warpgroup instructions exist on sm_90a alone, whatever the other files are built for.
file(GLOB hopper_sources CONFIGURE_DEPENDS
  csrc/kernels/cuda/hopper/*.cu csrc/kernels/cuda/attention/attend.cu
  csrc/kernels/cuda/attention/attend_backward.cu csrc/kernels/cuda/attention/decode_hopper.cu)
list(REMOVE_ITEM cuda_sources ${hopper_sources})
add_library(minite_hopper OBJECT ${hopper_sources})
set_target_properties(minite_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_link_libraries(minite_hopper PRIVATE minite_options)

# So do Blackwell's FP4 instructions on its two families. From CUDA 12.9 one binary serves a family.
set(blackwell_source ${PROJECT_SOURCE_DIR}/csrc/kernels/cuda/blackwell/multiply.cu)
list(REMOVE_ITEM cuda_sources ${blackwell_source})
add_library(minite_blackwell OBJECT ${blackwell_source})
set_target_properties(minite_blackwell PROPERTIES CUDA_ARCHITECTURES OFF)
set(suffix f)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
  set(suffix a)
endif()
foreach(family 100${suffix} 120${suffix})
  target_compile_options(minite_blackwell PRIVATE -gencode=arch=compute_${family},code=sm_${family})
endforeach()
target_link_libraries(minite_blackwell PRIVATE minite_options)

add_library(minite_cuda SHARED ${cuda_sources})
target_link_libraries(minite_cuda PRIVATE
  minite_hopper minite_blackwell minite_core c10_cuda torch_cuda CUDA::cudart)
# Torch has loaded cudart already, unless its CUDA is of another major version than nvcc's.
set_property(TARGET minite_cuda APPEND PROPERTY INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
install(TARGETS minite_cuda LIBRARY DESTINATION minite/lib)

# `--target other_cards` shows that the portable kernels assemble for cards that this build is not
# for. To be quick it makes unoptimised device code, and reads each file once for all cards.
list(FILTER cuda_sources INCLUDE REGEX "\\.cu$")
foreach(source IN LISTS cuda_sources)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
  string(MAKE_C_IDENTIFIER ${name} name)
  set(binary ${PROJECT_BINARY_DIR}/${name}.fatbin)
  add_custom_command(OUTPUT ${binary} DEPENDS ${source} DEPFILE ${binary}.d VERBATIM
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 --expt-relaxed-constexpr -I${PROJECT_SOURCE_DIR}/csrc
      -Xcicc=-O1 -Xptxas=-O0 -gencode "arch=compute_80,code=[sm_80,sm_100,sm_120]"
      -MD -MF ${binary}.d -fatbin ${source} -o ${binary})
  list(APPEND binaries ${binary})
endforeach()
add_custom_target(other_cards DEPENDS ${binaries})
