# The core library: everything that needs no nvcc.
include(cmake/Kernels.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  csrc/recipe/*.cpp csrc/ops/*.cpp csrc/model/*.cpp csrc/sampler/*.cpp csrc/objective/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "csrc/ops/cuda/[^/]+$")
add_library(minite_core SHARED ${core_sources})
target_link_libraries(minite_core PUBLIC minite_options torch_core PRIVATE minite_kernels)
# This code only calls kernels, and torch's headers are slow to optimise.
target_compile_options(minite_core PRIVATE -O1)
# They are slow to read too, so each layer compiles as one unit, and ops/bindings as another.
option(MINITE_UNITY "Compile the core library in a few large units" ON)
set_target_properties(minite_core PROPERTIES UNITY_BUILD ${MINITE_UNITY} UNITY_BUILD_MODE GROUP)
foreach(source ${core_sources})
  string(REGEX MATCH "csrc/([a-z]+)/((bindings)/|[a-z]+/)?[a-z0-9_]+\\.cpp$" matched ${source})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1}${CMAKE_MATCH_3})
endforeach()
install(TARGETS minite_core LIBRARY DESTINATION minite/lib)

# src/minite/support/build.py compares this with the installed torch before it loads a library.
set(release_file ${PROJECT_BINARY_DIR}/torch_release)
file(WRITE ${release_file} ${TORCH_RELEASE})
add_custom_command(TARGET minite_core POST_BUILD VERBATIM
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${release_file} $<TARGET_FILE_DIR:minite_core>)
install(FILES ${release_file} DESTINATION minite/lib)
