# GoogleTest programs for the parts that need no torch.
find_package(GTest REQUIRED)
enable_testing()
file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(minite_tests ${test_sources} csrc/sampler/scheduler.cpp)
target_link_libraries(minite_tests PRIVATE minite_kernels GTest::gtest_main)
add_test(NAME minite_tests COMMAND minite_tests)
