#include "base/error.h"

#include <atomic>
#include <cstdio>
#include <set>

#include "base/process.h"

namespace kt {
namespace {

void print_warning(const std::string& message) { std::fprintf(stderr, "kt-moe: %s\n", message.c_str()); }

std::atomic<void (*)(const std::string&)> warning_handler = print_warning;

}  // namespace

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

}  // namespace kt
