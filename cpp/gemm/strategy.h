// What the loop nest of gemm.cpp and a method of gemm/methods know of each other.
#pragma once

#include "gemm/left_side.h"
#include "gemm/lookahead.h"

namespace kt {

inline constexpr Index kGroupPanels = 16;

// A term that is being planned. The method and the step decide the order of summation, so they depend on
// `Product::all_rows` and not on the product's own rows.
struct Planning {
  const Kernels& kernels;
  const Product& product;
  const Term& term;
  const Tuning& tuning = kernels.tuning;
  Index rows = lesser(product.all_rows, kRowBlock);
  Index depth = term.b.depth(term.direction).size();
  bool forward = term.direction == Direction::kForward;
  bool plain = term.b.is_plain();
  bool coded = term.b.format().code != Code::kBf16;

  // The first of the tier's steps that serves these rows.
  Index step_among(std::span<const Step> steps, Index deepest = kMaxDepthStep) const;
  // A panel of such a B is a cache line or two from each of many rows. Memory serves longer runs far better.
  bool lies_across_panels() const { return plain && !forward && product.width > kPanel; }
  bool a_stays_in_cache() const;
};

// One block of a term's depth, for one panel.
struct Call {
  const Kernels& kernels;
  Workspace& space;
  Worker& worker;
  const Term& term;
  const LeftSide& a;
  Index panel;
  Prefetcher prefetcher{};

  bool transposed() const { return term.direction == Direction::kBackward; }
  Submatrix plain_part(Range step) const { return term.b.submatrix(term.direction, {panel, panel + 1}, step); }
};

// A method is a way for a panel of B to reach the micro-kernel. It inherits these defaults, and adds:
//
//   suits(planning)                          whether the tier has its kernel, and the term may use it
//   step(planning)                           the depth of one call of that kernel
//   multiply(call, product, first, weights)  one step of a packed B, from depth `first` on
//   multiply_plain(call, product, step)      the same for a plain B, if it takes one
struct Strategy {
  static constexpr LeftForm kLeft = LeftForm::kOperand;

  // Whether a block of the depth has several steps.
  static bool takes_deep_blocks(const Planning& of) { return of.plain || !of.a_stays_in_cache(); }
  // The panels that go through one block of the depth before any takes the next. Each group may have to pack A again,
  // and converting it to integers costs as much as copying it several times.
  static Index group(const Planning& of) {
    if (of.a_stays_in_cache()) return 1;
    return of.kernels.int16 != nullptr ? 4 * kGroupPanels : kGroupPanels;
  }

  // How many times the kernel walks a panel of this width.
  static Index passes(const Kernels& kernels, Index rows, Index width) {
    return width < kPanel ? ceil_div(rows, kernels.tuning.narrow_rows) : kernels.passes(rows);
  }
  // The walks that take runs from the prefetcher: those passes, and by default one that packs a packed B.
  static Index walks(const Call& /*call*/, const CodedBlocks& /*weights*/, Index passes) { return passes + 1; }
  static Index plain_walks(Index passes) { return passes; }
  // What those walks prefetch.
  static Blocks ahead(const Call& /*call*/, const Blocks& /*present*/, const Blocks& next, Index /*walks*/) {
    return next;
  }
};

}  // namespace kt
