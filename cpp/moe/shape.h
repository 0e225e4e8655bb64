#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "quant/matrix.h"

namespace kt {

// Unscoped, since it indexes arrays.
enum Projection : std::uint8_t { kGate, kUp, kDown };  // NOLINT(cppcoreguidelines-use-enum-class)

inline constexpr std::array kProjections{kGate, kUp, kDown};
inline constexpr std::array kProjectionNames{"gate", "up", "down"};

struct ExpertShape {
  Index experts = 0;
  Index hidden = 0;
  Index intermediate = 0;
  bool has_gate = true;
  bool has_bias = false;
  Format format{};
  bool plain = false;  // the weights are the caller's row-major BF16 tensors
  // Where they differ from `format`.
  std::optional<Format> gate_format{};
  std::optional<Format> down_format{};

  Format format_of(Projection projection) const {
    if (projection == kUp) return format;
    return (projection == kGate ? gate_format : down_format).value_or(format);
  }

  Index in(Projection projection) const { return projection == kDown ? intermediate : hidden; }
  Index out(Projection projection) const { return projection == kDown ? hidden : intermediate; }

  // Both sizes are padded with zeros to whole panels.
  Index hidden_panels() const { return ceil_div(hidden, kPanel); }
  Index intermediate_panels() const { return ceil_div(intermediate, kPanel); }

  std::span<const Projection> projections() const { return std::span(kProjections).subspan(has_gate ? 0 : 1); }
  // Those that lead from the hidden size to the intermediate one.
  std::span<const Projection> inward() const { return projections().first(has_gate ? 2 : 1); }
};

}  // namespace kt
