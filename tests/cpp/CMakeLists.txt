# A cross build has no GoogleTest library for its target, and compiles one from these sources.
set(KT_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, such as /usr/src/googletest/googletest")
# Compiling the suites takes longer than running them, so a second compiler may be given only some.
set(KT_TEST_SOURCES "*.cpp" CACHE STRING "Patterns for the test files to build")

file(GLOB suites CONFIGURE_DEPENDS ${KT_TEST_SOURCES})
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_executable(kt_tests ${suites} ${support})
target_include_directories(kt_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kt_tests PRIVATE kt_core)
set_source_files_properties(${suites} PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(${support} PROPERTIES COMPILE_OPTIONS -O1)

if(KT_X86)
  kt_add_tier(kt_tests wide -O1 -mavx2 -mfma)
  target_sources(kt_tests PRIVATE amx/decoder.cpp amx/emulator.cpp amx/emulator_test.cpp amx/tier_test.cpp)
  set_source_files_properties(amx/emulator_test.cpp amx/tier_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
  include(amx/mutants.cmake)
endif()

find_package(Threads REQUIRED)
target_link_libraries(kt_tests PRIVATE Threads::Threads)
if(KT_GTEST_SOURCE)
  add_library(kt_gtest STATIC ${KT_GTEST_SOURCE}/src/gtest-all.cc ${KT_GTEST_SOURCE}/src/gtest_main.cc)
  target_include_directories(kt_gtest SYSTEM PUBLIC ${KT_GTEST_SOURCE}/include PRIVATE ${KT_GTEST_SOURCE})
  target_compile_options(kt_gtest PRIVATE -O0)
  target_link_libraries(kt_tests PRIVATE kt_gtest)
else()
  find_package(GTest REQUIRED)
  target_link_libraries(kt_tests PRIVATE GTest::gtest_main)
endif()

add_test(NAME kt_tests COMMAND kt_tests)
