// The installed hwloc, with the version of 2.2 and without the flag that came in 2.5.
#pragma once

#include_next <hwloc.h>

#undef HWLOC_API_VERSION
#define HWLOC_API_VERSION 0x00020100
#pragma GCC poison HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING
