#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace kt {

// Joins text and numbers. It avoids streams, which crash when two C++ runtimes share a process.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... cause) {
  throw std::invalid_argument(concat(cause...));
}

template <class... Parts>
void require(bool holds, const Parts&... cause) {
  if (!holds) refuse(cause...);
}

class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // copies without throwing, as an exception must
};

}  // namespace kt
