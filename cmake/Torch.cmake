# Finds the torch of the chosen Python. Torch's own CMake package is not used: with a CUDA build of
# torch it demands a CUDA toolkit, which the core library must not need.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install torch first.")
endif()

file(READ ${TORCH_ROOT}/version.py torch_versions)
string(REGEX MATCH "__version__ = .([0-9]+\\.[0-9]+)" matched "${torch_versions}")
set(TORCH_RELEASE ${CMAKE_MATCH_1})

add_library(torch_core INTERFACE)
target_include_directories(torch_core SYSTEM INTERFACE
  ${TORCH_ROOT}/include ${TORCH_ROOT}/include/torch/csrc/api/include)
target_link_directories(torch_core INTERFACE ${TORCH_ROOT}/lib)
target_link_libraries(torch_core INTERFACE c10 torch_cpu)
