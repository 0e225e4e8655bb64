#include "gemm/plan.h"

#include <algorithm>

#include "gemm/workspace.h"
#include "kernels/int8.h"
#include "runtime/cpu.h"

namespace kt {
namespace {

// A larger A would leave L2 between one panel and the next.
constexpr Index kResidentBytes = Index{512} << 10;

constexpr Index kGroupPanels = 16;

// At 256 bits, Zen widens BF16 on idle units as it multiplies, and is better off with a deep panel of BF16.
bool fuses_packing(const Kernels& kernels) {
  return kernels.multiply_packing != nullptr && (cpu_is_intel() || kernels.tile.columns == kPanel);
}

bool suits_int16(const Int16Kernels& int16, const Product& product, const Term& term) {
  return product.all_rows >= int16.least_rows(term.b.format()) && product.width >= int16.least_panels * kPanel &&
         (term.a_is_padded || unpadded_depth(term) % kPanel == 0) && !term.a_is_transposed &&
         term.a_mask.row_keys == nullptr && product.width % kPanel == 0 &&
         term.b.depth(term.direction).size() % kPanel == 0;
}

bool takes_int8(const Kernels& kernels, const Term& term) {
  return kernels.int8 != nullptr && feeds_int8(term.b.format()) && !term.a_is_transposed &&
         term.a_mask.row_keys == nullptr;
}

// It takes two tiles of rows to hide the packing. Its panels have no sums of their own, to start from a bias or to
// mask.
bool suits_pipeline(const Product& product, const Term& term) {
  constexpr Index kLeastRows = 8;
  const bool sums_alone =
      term.direction == Direction::kForward || (term.bias == nullptr && term.mask.row_keys == nullptr);
  const Format& format = term.b.format();
  const bool has_whole_bands = format.group_columns % kPipelinedGroupMultiple == 0 && !format.reordered;
  return product.all_rows >= kLeastRows && sums_alone && has_whole_bands;
}

// With one tile of rows, a plain matrix waits for memory however it is packed.
bool suits_feeding(const Product& product, const Term& term) {
  if (!term.b.is_plain()) return term.b.format().code == Code::kBf16;
  return product.all_rows >= 2 * kRowMultiple && product.width % kPanel == 0 &&
         term.b.depth(term.direction).size() % kPanel == 0 && term.b_mask.row_keys == nullptr;
}

Method method_for(const Kernels& kernels, const Product& product, const Term& term) {
  const bool forward = term.direction == Direction::kForward;
  const bool coded = term.b.format().code != Code::kBf16;
  if (coded && forward && product.all_rows <= kFewRows && !term.b.format().reordered) return Method::kInRegisters;
  if (takes_int8(kernels, term)) return Method::kInt8;
  if (kernels.int16 != nullptr && suits_int16(*kernels.int16, product, term)) return Method::kInt16;
  if (!term.b.is_plain() && !coded && forward) return Method::kInPlace;
  if (kernels.multiply_fed != nullptr && suits_feeding(product, term)) return Method::kFed;
  if (term.b.is_plain()) return Method::kPacked;
  if (kernels.multiply_pipelined != nullptr && suits_pipeline(product, term)) return Method::kPipelined;
  return fuses_packing(kernels) ? Method::kFused : Method::kPacked;
}

// Deep steps start and end a tile less often. With few rows, writing a panel to scratch is much of the work, and it
// matters more that the panel stays in L1, unless narrow vectors decode it too slowly for that to show. Tiles load
// from L2 nearly as fast as they multiply, and their sums are slow to store. Weights that are prefetched to L1 must fit
// there.
Index step_for(const Kernels& kernels, const Product& product, const Term& term, Method method, Index rows) {
  const Index tiles = ceil_div(rows, kernels.tile.rows);
  const bool coded = term.b.format().code != Code::kBf16;
  switch (method) {
    case Method::kInRegisters:
      return kMaxDepthStep;
    case Method::kInt16:
      return kInt16Depth;
    case Method::kInt8:
      return kInt8Depth;
    case Method::kFused:
      return coded ? kMaxDepthStep : 4 * kPanel;
    case Method::kFed:
      return tiles > 4 ? kMaxFedStep : kMaxFedStep / 2;
    case Method::kPipelined:
      if (coded) return kMaxPipelinedStep;
      if (kernels.stops_at_l2) return tiles <= 2 ? 2 * kPanel : 4 * kPanel;
      if (tiles <= 3) return kPanel;
      return tiles <= 16 ? 2 * kPanel : 4 * kPanel;
    case Method::kInPlace:
      return tiles <= 3 && !kernels.has_matrix_unit() && !kernels.stops_at_l2 ? 2 * kPanel : kMaxDepthStep;
    case Method::kPacked:
      break;
  }
  // A sum over rows may come in several products, cut at multiples of kRowBlock.
  if (product.width < kPanel) return term.a_is_transposed ? kRowBlock : 8 * kPanel;
  if (term.b.is_plain()) return 4 * kPanel;
  if (kernels.has_matrix_unit())
    return term.direction == Direction::kBackward && term.b.row_stride() % kCacheWay == 0 ? 4 * kPanel : kMaxDepthStep;
  if (tiles > 8 || (coded && kernels.tile.columns < kPanel)) return kMaxDepthStep;
  return tiles > 4 ? 8 * kPanel : 2 * kPanel;
}

// A panel of such a B is a cache line or two from each of many rows. Memory serves longer runs far better.
bool lies_across_panels(const Product& product, const Term& term) {
  return term.b.is_plain() && term.direction == Direction::kBackward && product.width > kPanel;
}

// Shallow terms do not count, so a client may leave one out where it is zero, and keep the plan of the others.
bool a_stays_in_cache(const Kernels& kernels, const Product& product, Index rows) {
  const Term& first = product.terms.front();
  Index depth = 0;
  const void* last = nullptr;
  for (const Term& term : product.terms) {
    const Index own = term.b.depth(term.direction).size();
    if (own >= first.b.depth(first.direction).size() && std::exchange(last, term.a.data) != term.a.data) depth += own;
  }
  if (takes_int8(kernels, first)) return rows * depth <= kResidentBytes;
  return rows * depth * (kernels.int16 != nullptr ? 2 : size_of(kernels.operand)) <= kResidentBytes;
}

// Integer rows are converted once, and kept. If they outgrow L2, a step of them and the sums of a few panels still fit
// the megabyte that every CPU with 512 bits has.
bool takes_steps_in_cache(const Kernels& kernels, const Product& product, Method method, Index rows) {
  const Term& first = product.terms.front();
  const Index bytes = rows * ceil_div(first.b.depth(first.direction).size(), kInt16Depth) * Index{sizeof(Int16Row)};
  return method == Method::kInt16 && kernels.tile.columns == kPanel && 2 * bytes <= kLargeLeftBytes &&
         (first.b.is_plain() || !a_stays_in_cache(kernels, product, rows));
}

}  // namespace

Index output_count(const Product& product) { return std::ranges::max(product.terms, {}, &Term::output).output + 1; }

Plan plan_term(const Kernels& kernels, const Product& product, const Term& term) {
  const Index rows = lesser(product.all_rows, kRowBlock);
  const Method method = method_for(kernels, product, term);
  Index step = step_for(kernels, product, term, method, rows);
  Index block = step;
  if (lies_across_panels(product, term)) {
    if (method != Method::kInt16 && method != Method::kFed) block = step = 2 * kPanel;
  } else if (takes_steps_in_cache(kernels, product, method, rows)) {
    block = step;
  } else if (term.b.is_plain() || method == Method::kPipelined ||
             (method != Method::kFed && !a_stays_in_cache(kernels, product, rows))) {
    block = kMaxDepthStep;
  }
  // What is packed of A must fit its scratch.
  static_assert(int8_capacity(kRowBlock) * sizeof(Int8Row) * kMaxDepthStep / kInt8Depth <= Workspace::kLeftBytes);
  while (method != Method::kInt8 && rows * (block + kPanel) * size_of(kernels.operand) > Workspace::kLeftBytes)
    block /= 2;
  step = lesser(step, block);
  // Blocks of nearly equal depth keep the prefetching even. A plain matrix may be cut anywhere, and keeps whole steps.
  const Index depth = term.b.depth(term.direction).size();
  const Index unit = block > step || takes_integers(method) || term.b.is_plain() ? step : kPanel;
  if (depth > block) block = round_up(ceil_div(depth, ceil_div(depth, block)), unit);
  return {method, lesser(step, block), block};
}

Index plan_group(const Kernels& kernels, const Product& product) {
  const Index rows = lesser(product.all_rows, kRowBlock);
  const Index fitting =
      product.c.data != nullptr ? product.panels.size() : Workspace::kSumRows / (output_count(product) * rows);
  const Term& first = product.terms.front();
  if (lies_across_panels(product, first)) return lesser(fitting, kGroupPanels);
  if (first.direction == Direction::kBackward && method_for(kernels, product, first) == Method::kPipelined) {
    // Few rows wait for memory, which serves a row of blocks faster than a column.
    const bool waits = first.b.format().code == Code::kBf16 && rows <= 4 * kernels.tile.rows;
    return waits ? lesser(fitting, kGroupPanels / 2) : 1;
  }
  if (a_stays_in_cache(kernels, product, rows)) return 1;
  if (takes_steps_in_cache(kernels, product, method_for(kernels, product, first), rows)) {
    const Index panel_bytes = output_count(product) * rows * kPanel * size_of(DType::kF32);
    return lesser(fitting, kResidentBytes / 2 / panel_bytes);
  }
  if (!first.b.is_plain() && method_for(kernels, product, first) == Method::kFed)
    return lesser(fitting, kGroupPanels / 2);
  // Each group may have to pack A again, and converting it costs as much as copying it several times.
  return lesser(fitting, kernels.int16 != nullptr ? 4 * kGroupPanels : kGroupPanels);
}

}  // namespace kt
