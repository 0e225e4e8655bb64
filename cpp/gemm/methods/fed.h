// The micro-kernel asks for the panel a piece at a time.
#pragma once

#include "gemm/strategy.h"

namespace kt::methods {

struct Fed : Strategy {
  // With one tile of rows, a plain matrix waits for memory however it is packed.
  static bool suits(const Planning& of) {
    if (of.kernels.multiply_fed == nullptr || of.coded) return false;
    return !of.plain || (of.rows >= 2 * kRowMultiple && of.product.width % kPanel == 0 && of.depth % kPanel == 0 &&
                         of.term.b_mask.row_keys == nullptr);
  }
  static Index step(const Planning& of) { return of.step_among(of.tuning.fed, kMaxFedStep); }
  static bool takes_deep_blocks(const Planning& of) { return of.plain; }
  static Index group(const Planning& of) {
    return of.plain || of.a_stays_in_cache() ? Strategy::group(of) : kGroupPanels / 2;
  }
  static Index plain_walks(Index passes) { return passes + 1; }

  // Backward, through a column of BF16 blocks.
  static void multiply(Call& call, PanelProduct& product, Index /*first*/, const CodedBlocks& weights) {
    const auto pack = [blocks = weights.blocks, transpose = call.kernels.transpose_piece](Index depth, Index column,
                                                                                          Bf16* piece) {
      const auto* block = blocks.at<Bf16>(depth / kPanel);
      transpose(block + column * kPanel + 2 * (depth % kPanel), piece);
    };
    call.kernels.multiply_fed(product, Feeder::of(pack), call.prefetcher);
  }

  static void multiply_plain(Call& call, PanelProduct& product, Range step) {
    const Rows rows = call.plain_part(step).rows;
    const bool by_rows = call.transposed();
    const auto kernel = by_rows ? call.kernels.pack_rows : call.kernels.pack_columns;
    const auto pack = [=](Index depth, Index column, Bf16* piece) {
      kernel({by_rows ? rows.from(depth, column) : rows.from(column, depth), kPiece, kPiece, piece, kPiece, kPiece});
    };
    call.kernels.multiply_fed(product, Feeder::of(pack), call.prefetcher);
  }
};

}  // namespace kt::methods
