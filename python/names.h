// Enumerators, by the names that Python gives them.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "base/error.h"

namespace kt::python {

// The enumerator whose place among `names` holds `name`.
template <class Enum, std::size_t N>
Enum parse(const char* what, std::string_view name, const std::array<const char*, N>& names) {
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), "unknown ", what, " \"", name, "\"");
  return static_cast<Enum>(found - names.begin());
}

}  // namespace kt::python
