# The host kernels. The tuned ones are compiled once for each instruction set of the architecture,
# and csrc/kernels/cpu/isa.cpp chooses among them at run time.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/reference/*.cpp csrc/kernels/cpu/*.cpp)
add_library(minite_kernels STATIC ${kernel_sources})
target_link_libraries(minite_kernels PUBLIC minite_options OpenMP::OpenMP_CXX)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  set(instruction_sets AVX512_BF16 AVX512 AVX2)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(instruction_sets NEON)
endif()

file(GLOB tuned_sources CONFIGURE_DEPENDS csrc/kernels/cpu/tuned/*.cpp)
foreach(isa ${instruction_sets} PORTABLE)
  add_library(minite_${isa} OBJECT ${tuned_sources})
  target_compile_definitions(minite_${isa} PRIVATE MINITE_ISA_${isa})
  target_link_libraries(minite_${isa} PRIVATE minite_options)
  # One unit for each set, as the intrinsics' header takes longer to read than most kernels.
  set_target_properties(minite_${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_sources(minite_kernels PRIVATE $<TARGET_OBJECTS:minite_${isa}>)
endforeach()
