# The core library: everything that needs no nvcc.
include(cmake/Kernels.cmake)

file(GLOB core_sources CONFIGURE_DEPENDS
  csrc/recipe/*.cpp csrc/ops/*.cpp csrc/model/*.cpp csrc/sampler/*.cpp csrc/objective/*.cpp)
add_library(minite_core SHARED ${core_sources})
target_link_libraries(minite_core PUBLIC minite_options torch_core PRIVATE minite_kernels)
# This code only calls kernels, and torch's headers are slow to optimise.
target_compile_options(minite_core PRIVATE -O1)
install(TARGETS minite_core LIBRARY DESTINATION minite/lib)
