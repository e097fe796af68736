cmake_minimum_required(VERSION 3.25)
project(minite LANGUAGES CXX)

option(MINITE_CUDA "Build the CUDA library if nvcc is found" ON)
option(MINITE_TESTS "Build the C++ tests" OFF)
option(MINITE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${MINITE_WERROR})
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(NOT SKBUILD)
  # A development build lands in the package, so that an editable install finds it.
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/src/minite/lib)
endif()

include(cmake/Torch.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Contraction would fuse a multiply and an add in one kernel and not in its twin, and open a gap.
add_library(minite_options INTERFACE)
target_include_directories(minite_options INTERFACE csrc)
target_compile_options(minite_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -fno-math-errno -Wall -Wextra>
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false --expt-relaxed-constexpr -Xcompiler=-ffp-contract=off>)

include(cmake/Core.cmake)
if(MINITE_CUDA)
  include(cmake/Cuda.cmake)
endif()
if(MINITE_TESTS)
  include(cmake/Tests.cmake)
endif()
