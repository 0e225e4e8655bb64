#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "base/range.h"

namespace kt {

// Guards process-wide state. A fork waits for it, so a child never inherits it locked. Not recursive: hold it briefly.
std::unique_lock<std::mutex> lock_globals();

// Changes in a forked child, which has none of its parent's other threads.
int fork_generation();

// Reports the first warning of each topic in a process: to the handler, on the calling thread, or else to stderr.
void warn_once(std::string_view topic, const std::string& message);
void set_warning_handler(void (*handler)(const std::string&));

// Bytes that can be touched without swapping, within the limits of the process's control groups.
Index available_memory();

// Throws OutOfMemory, stating need and supply.
void require_memory(const char* purpose, Index bytes);

// The control groups' CPU limit, in cores.
std::optional<double> cpu_quota();

// These read a control group tree other than the process's own, from `leaf` up to `root`.
std::optional<Index> cgroup_memory_left(const std::string& root, const std::string& leaf);
std::optional<double> cgroup_cpu_quota(const std::string& root, const std::string& leaf);

}  // namespace kt
