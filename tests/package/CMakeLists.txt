# A user's project: it sees only the installed package.
cmake_minimum_required(VERSION 3.22)
project(kt_moe_package_test LANGUAGES CXX)

find_package(kt_moe REQUIRED COMPONENTS torch)
find_package(GTest REQUIRED)

add_subdirectory(../../examples/libtorch example)
add_executable(torch_test torch_test.cpp)
target_link_libraries(torch_test PRIVATE kt_moe::torch GTest::gtest_main)

enable_testing()
add_test(NAME torch_test COMMAND torch_test)
add_test(NAME example COMMAND train)
