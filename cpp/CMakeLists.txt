file(GLOB sources CONFIGURE_DEPENDS base/*.cpp runtime/*.cpp kernels/*.cpp quant/*.cpp gemm/*.cpp weights/*.cpp
                                    optim/*.cpp moe/*.cpp dense/*.cpp)
add_library(kt_core STATIC ${sources})
add_library(kt_moe::core ALIAS kt_core)
target_compile_features(kt_core PUBLIC cxx_std_20)
target_include_directories(kt_core PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>
                                          $<INSTALL_INTERFACE:include/kt_moe>)

# GCC would copy the small structs of each step with wide loads, which stall on the narrow stores before them.
set_source_files_properties(gemm/gemm.cpp PROPERTIES COMPILE_OPTIONS -fno-tree-slp-vectorize)
kt_add_tier(kt_core kernels/portable)
if(KT_X86)
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  kt_add_tier(kt_core kernels/avx2 ${avx2} -mtune=haswell)
  kt_add_tier(kt_core kernels/avx512 ${avx512})
  kt_add_tier(kt_core kernels/avx512_bf16 ${avx512} -mavx512bf16)
  kt_add_tier(kt_core kernels/amx)
endif()

find_package(Threads REQUIRED)
target_link_libraries(kt_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(KT_HWLOC)
  find_path(HWLOC_INCLUDE_DIR hwloc.h)
  find_library(HWLOC_LIBRARY hwloc)
endif()
if(KT_HWLOC AND HWLOC_INCLUDE_DIR AND HWLOC_LIBRARY)
  target_include_directories(kt_core SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
  target_link_libraries(kt_core PRIVATE ${HWLOC_LIBRARY})
  target_compile_definitions(kt_core PRIVATE KT_HAVE_HWLOC)
else()
  message(WARNING "Building without hwloc (libhwloc-dev): every machine will count as one NUMA node")
endif()
