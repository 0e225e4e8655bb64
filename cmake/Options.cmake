# Compiler settings for every target of the project.

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "kt-moe needs GCC 12 or Clang 14, or newer; set CXX to one, for example CXX=g++-12")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Most of the time to compile a file goes on the standard headers, so the scripts join files where they can. A file with
# options of its own, as a tier's has, is never joined.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)

add_compile_options(-Wall -Wextra)
if(KT_SANITIZE)
  add_compile_options(-fsanitize=${KT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${KT_SANITIZE})
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(KT_X86 ON)
endif()

# Adds a tier's folder to `target`. Only these sources get instructions beyond the baseline.
function(kt_add_tier target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/*.cpp)
  target_sources(${target} PRIVATE ${sources})
  # The kernels name their vectors. Any more that the compiler makes take registers from the sums.
  set(options -ffp-contract=fast -fno-tree-slp-vectorize -Wno-psabi ${ARGN})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()
