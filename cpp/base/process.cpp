#include "base/process.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <set>
#include <string_view>

#include "base/error.h"

namespace kt {
namespace {

constexpr const char* kCgroupRoot = "/sys/fs/cgroup";

std::mutex globals;
std::atomic<int> forks = 0;

[[maybe_unused]] const int kForkHandlers = pthread_atfork([] { globals.lock(); }, [] { globals.unlock(); },
                                                          [] {
                                                            ++forks;
                                                            globals.unlock();
                                                          });

void print_warning(const std::string& message) { std::fprintf(stderr, "kt-moe: %s\n", message.c_str()); }

std::atomic<void (*)(const std::string&)> warning_handler = print_warning;

// Empty if the file is missing. It starts with a line break, so that every line follows one.
std::string read_text(const std::string& path) {
  std::string text = "\n";
  if (std::FILE* file = std::fopen(path.c_str(), "re")) {
    std::array<char, 16384> buffer{};
    text.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file));
    std::fclose(file);
  }
  return text;
}

std::optional<Index> number_after(const std::string& text, std::string_view key = "\n") {
  const auto at = text.find(key);
  if (at == std::string::npos) return std::nullopt;
  const char* start = text.c_str() + at + key.size();
  char* end = nullptr;
  const Index value = std::strtoll(start, &end, 10);
  return end == start || value < 0 ? std::nullopt : std::optional(value);
}

// The process's group under a version 1 controller, or else under version 2.
std::string own_cgroup(const std::string& controller) {
  const std::string groups = read_text("/proc/self/cgroup");
  for (const std::string& key : {":" + controller + ":", ":" + controller + ",", std::string("\n0:")}) {
    if (const auto at = groups.find(key); at != std::string::npos) {
      const auto path = groups.find('/', at);
      return path == std::string::npos ? "" : groups.substr(path, groups.find('\n', path) - path);
    }
  }
  return "";
}

// The tightest limit of a group and its ancestors. `limit_of` gets a group's version 2 and version 1 folders.
template <class Limit>
auto tightest(const std::string& root, const char* controller, std::string leaf, Limit limit_of) {
  decltype(limit_of(root, root)) result;
  while (true) {
    const auto limit = limit_of(concat(root, leaf, "/"), concat(root, "/", controller, leaf, "/"));
    if (limit && (!result || *limit < *result)) result = limit;
    const auto parent = leaf.rfind('/');
    if (parent == std::string::npos) return result;
    leaf.resize(parent);
  }
}

// The page cache counts as used, but yields.
std::optional<Index> memory_left(const std::string& folder, const char* limit_file, const char* usage_file,
                                 const std::string& stat_prefix) {
  const auto limit = number_after(read_text(folder + limit_file));
  if (!limit) return std::nullopt;
  const std::string stat = read_text(folder + "memory.stat");
  const Index cache = number_after(stat, "\n" + stat_prefix + "inactive_file ").value_or(0) +
                      number_after(stat, "\n" + stat_prefix + "active_file ").value_or(0);
  const Index used = number_after(read_text(folder + usage_file)).value_or(0) - cache;
  return std::max<Index>(*limit - std::max<Index>(used, 0), 0);
}

}  // namespace

std::unique_lock<std::mutex> lock_globals() { return std::unique_lock(globals); }

int fork_generation() { return forks; }

void warn_once(std::string_view topic, const std::string& message) {
  {
    const auto lock = lock_globals();
    static std::set<std::string> reported;
    if (!reported.emplace(topic).second) return;
  }
  warning_handler.load()(message);
}

void set_warning_handler(void (*handler)(const std::string&)) {
  warning_handler = handler != nullptr ? handler : print_warning;
}

std::optional<Index> cgroup_memory_left(const std::string& root, const std::string& leaf) {
  return tightest(root, "memory", leaf, [](const std::string& v2, const std::string& v1) {
    const auto left = memory_left(v2, "memory.max", "memory.current", "");
    return left ? left : memory_left(v1, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_");
  });
}

std::optional<double> cgroup_cpu_quota(const std::string& root, const std::string& leaf) {
  return tightest(root, "cpu", leaf, [](const std::string& v2, const std::string& v1) -> std::optional<double> {
    const std::string both = read_text(v2 + "cpu.max");
    auto quota = number_after(both);
    auto period = number_after(both, " ");
    if (!quota) {
      quota = number_after(read_text(v1 + "cpu.cfs_quota_us"));
      period = number_after(read_text(v1 + "cpu.cfs_period_us"));
    }
    if (!quota || !period || *period == 0) return std::nullopt;
    return static_cast<double>(*quota) / static_cast<double>(*period);
  });
}

Index available_memory() {
  constexpr Index kUnknown = std::numeric_limits<Index>::max();
  const auto kilobytes = number_after(read_text("/proc/meminfo"), "\nMemAvailable:");
  return std::min(kilobytes ? *kilobytes * 1024 : kUnknown,
                  cgroup_memory_left(kCgroupRoot, own_cgroup("memory")).value_or(kUnknown));
}

void require_memory(const char* purpose, Index bytes) {
  constexpr Index kWorthAsking = Index{16} << 20;
  if (bytes < kWorthAsking) return;
  if (const Index supply = available_memory(); bytes > supply) {
    throw OutOfMemory(
        concat(bytes >> 20, " MiB are needed for ", purpose, ", but ", supply >> 20, " MiB are available"));
  }
}

std::optional<double> cpu_quota() { return cgroup_cpu_quota(kCgroupRoot, own_cgroup("cpu")); }

}  // namespace kt
