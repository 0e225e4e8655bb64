# Copies of the AMX tier's source, each with one deliberate break, and amx/mutants.h, which lists them.
set(original ${PROJECT_SOURCE_DIR}/cpp/kernels/amx/table.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
file(READ ${original} source)

function(kt_add_mutant name from to)
  string(REPLACE "${from}" "${to}" mutant "${source}")
  if(mutant STREQUAL source)
    message(FATAL_ERROR "The mutant ${name} needs \"${from}\" in ${original}")
  endif()
  string(REPLACE "with_amx" "with_${name}" mutant "${mutant}")
  file(CONFIGURE OUTPUT amx/${name}.cpp CONTENT "${mutant}" @ONLY)
  target_sources(kt_suites PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/amx/${name}.cpp)
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/amx/${name}.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set(declarations "${declarations}Kernels with_${name}(const Kernels&);\n" PARENT_SCOPE)
  set(entries "${entries}{\"${name}\", with_${name}}, " PARENT_SCOPE)
endfunction()

kt_add_mutant(a_stride_in_elements "product.a.stride * Index{sizeof(Bf16)}" "product.a.stride")
kt_add_mutant(b_stride_of_a_full_panel "b_stride = product.width" "b_stride = kPanel")
kt_add_mutant(c_stride_of_a_dense_tile "c_stride = product.c.stride" "c_stride = product.width")
kt_add_mutant(half_rows "row_bytes[tile] = kTileRowBytes" "row_bytes[tile] = kTileRowBytes / 2")
kt_add_mutant(short_tiles "? height :" "? (height + 1) / 2 :")
kt_add_mutant(both_halves_from_the_first "packed, column, panel" "packed, 0, panel")
kt_add_mutant(stale_configuration "__builtin_memcmp(&current, &wanted, sizeof(Config)) != 0" "current.palette == 0")

file(CONFIGURE OUTPUT amx/mutants.h CONTENT [[
#pragma once
#include "kernels/table.h"
namespace kt {
@declarations@
struct Mutant { const char* name; Kernels (*make)(const Kernels&); };
inline constexpr Mutant kMutants[] = {@entries@};
}
]] @ONLY)
target_include_directories(kt_suites SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
