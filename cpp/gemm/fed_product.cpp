#include "gemm/fed_product.h"

namespace kt {

void multiply_fed_by_blocks(const Kernels& kernels, const PanelProduct& product, const Blocks& blocks,
                            Prefetcher& prefetcher) {
  const auto pack = [blocks, transpose = kernels.transpose_piece](Index depth, Index column, Bf16* piece) {
    const auto* block = reinterpret_cast<const Bf16*>(blocks.first + depth / kPanel * blocks.stride);
    transpose(block + column * kPanel + 2 * (depth % kPanel), piece);
  };
  kernels.multiply_fed(product, Feeder::of(pack), prefetcher);
}

void multiply_fed_by_rows(const Kernels& kernels, const PanelProduct& product, Rows rows, Direction direction,
                          Prefetcher& prefetcher) {
  const auto pack = [&](Index depth, Index column, Bf16* piece) {
    if (direction == Direction::kForward) {
      kernels.pack_columns({rows.from(column, depth), kPiece, kPiece, piece, kPiece, kPiece});
    } else {
      kernels.pack_rows({rows.from(depth, column), kPiece, kPiece, piece, kPiece, kPiece});
    }
  };
  kernels.multiply_fed(product, Feeder::of(pack), prefetcher);
}

}  // namespace kt
