cmake_minimum_required(VERSION 3.22)
project(kt_moe_example LANGUAGES CXX)

find_package(kt_moe REQUIRED COMPONENTS torch)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE kt_moe::torch)
