#include "gemm/plan.h"

#include <algorithm>

namespace kt {
namespace {

// Calls `body(method)`.
template <std::size_t I = 0>
auto with_first_suitable(const Planning& of, const auto& body) {
  using M = std::variant_alternative_t<I, Method>;
  if constexpr (I + 1 < std::variant_size_v<Method>) {
    if (!M::suits(of)) return with_first_suitable<I + 1>(of, body);
  }
  return body(M());
}

}  // namespace

Index Planning::step_among(std::span<const Step> steps, Index deepest) const {
  const auto found = std::ranges::find_if(steps, [this](const Step& step) { return rows <= step.most_rows; });
  return coded || found == steps.end() ? deepest : found->depth;
}

// Shallow terms do not count, so a client may leave one out where it is zero, and keep the plan of the others.
bool Planning::a_stays_in_cache() const {
  const Planning first{kernels, product, product.terms.front()};
  Index columns = 0;
  const void* last = nullptr;
  for (const Term& each : product.terms) {
    const Index own = each.b.depth(each.direction).size();
    if (own >= first.depth && std::exchange(last, each.a.data) != each.a.data) columns += own;
  }
  if (methods::Int8::suits(first)) return rows * columns <= tuning.resident_bytes;
  return rows * columns * (kernels.int16 != nullptr ? 2 : size_of(kernels.operand)) <= tuning.resident_bytes;
}

Plan plan_term(const Kernels& kernels, const Product& product, const Term& term) {
  const Planning of{kernels, product, term};
  return with_first_suitable(of, [&]<class M>(M method) -> Plan {
    Index step = M::step(of);
    Index block = !of.lies_across_panels() && M::takes_deep_blocks(of) ? kMaxDepthStep : step;
    // What is packed of A must fit its scratch.
    static_assert(int8_capacity(kRowBlock) * sizeof(Int8Row) * kMaxDepthStep / kInt8Depth <= Workspace::kLeftBytes);
    while (M::kLeft != LeftForm::kInt8 && of.rows * (block + kPanel) * size_of(kernels.operand) > Workspace::kLeftBytes)
      block /= 2;
    step = lesser(step, block);
    // Blocks of nearly equal depth keep the prefetching even. A plain matrix may be cut anywhere, and keeps whole
    // steps.
    const Index unit = block > step || is_integer(M::kLeft) || of.plain ? step : kPanel;
    if (of.depth > block) block = round_up(ceil_div(of.depth, ceil_div(of.depth, block)), unit);
    return {method, M::kLeft, lesser(step, block), block};
  });
}

Index plan_group(const Kernels& kernels, const Product& product) {
  const Planning of{kernels, product, product.terms.front()};
  const Index fitting =
      product.c.data != nullptr ? product.panels.size() : Workspace::kSumRows / (output_count(product) * of.rows);
  if (of.lies_across_panels()) return lesser(fitting, kGroupPanels);
  return std::clamp<Index>(with_first_suitable(of, [&]<class M>(M) { return M::group(of); }), 1, fitting);
}

}  // namespace kt
