# Provides kt_moe::core, and kt_moe::torch with COMPONENTS torch.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/kt_moeTargets.cmake)

foreach(component IN LISTS kt_moe_FIND_COMPONENTS)
  if(NOT component MATCHES "^(core|torch)$")
    set(kt_moe_FOUND FALSE)
    set(kt_moe_NOT_FOUND_MESSAGE "kt_moe has the components core and torch, not ${component}")
  endif()
endforeach()

# The adapter is one header, so it is compiled against the user's own libtorch.
if("torch" IN_LIST kt_moe_FIND_COMPONENTS AND NOT TARGET kt_moe::torch)
  find_dependency(Torch)
  add_library(kt_moe::torch INTERFACE IMPORTED)
  target_link_libraries(kt_moe::torch INTERFACE kt_moe::core torch)
endif()
