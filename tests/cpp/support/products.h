// What the suites of products share: matrices with their values, and a way to run one product.
#pragma once

#include <algorithm>
#include <cmath>

#include "gemm/gemm.h"
#include "quant/store.h"
#include "support/codes.h"
#include "support/panel.h"
#include "support/tiers.h"

namespace kt::test {

inline constexpr Direction kDirections[] = {Direction::kForward, Direction::kBackward};

// A matrix with its memory and its values.
struct Weights {
  // Plain, or packed as BF16.
  Weights(const Kernels& kernels, Values drawn, Index out, Index in, bool plain)
      : values(std::move(drawn)), tensor(DType::kBf16, {out, in}, values, Layout::kPadded) {
    matrix = plain ? Matrix::plain(tensor.rows(), out, in) : allocate({}, out, in);
    for (Index block = 0; !plain && block < matrix.out_blocks().end; ++block)
      store_weights(kernels, matrix, block, tensor.view());
  }

  Weights(const Kernels& kernels, Random& random, const Format& format, Index out, Index in)
      : Weights(kernels, RandomMatrix(random, format, out, in, 1), format, out, in) {}

  Weights(const Kernels& kernels, const RandomMatrix& drawn, const Format& format, Index out, Index in)
      : values(drawn.weights) {
    matrix = allocate(format, out, in);
    const Pages scratch(kWorkerScratchBytes);
    for (Index block = 0; block < matrix.out_blocks().end; ++block)
      store_codes(kernels, matrix, block, drawn.matrix, scratch.data());
  }

  Matrix allocate(const Format& format, Index out, Index in) {
    const Matrix layout = Matrix::packed(format, out, in);
    memory = Pages(layout.bytes());
    return layout.at(memory.data());
  }

  Index depth(Direction direction) const { return direction == Direction::kForward ? matrix.in() : matrix.out(); }
  Values product(const Values& a, Direction direction) const {
    return product_of(a, direction == Direction::kForward ? transposed(values, matrix.out(), matrix.in()) : values,
                      depth(direction));
  }

  Values values;
  Tensor tensor;
  Pages memory;
  Matrix matrix;
};

class Products : public TierTest {
 protected:
  // Through the epilogue, as `parts` x `parts` products that each foresee the next.
  static Values run(const Term& whole, Index rows, Index parts = 1, const Kernels& kernels = tier()) {
    const Index width = whole.direction == Direction::kForward ? whole.b.out() : whole.b.in();
    const Range panels = whole.b.panels(whole.direction);
    Values result(rows * width, NAN);
    Runtime::Lease(*runtime()).run("test", even_tasks(1, 1), [&](Worker& worker) {
      if (worker.tasks.take() == nullptr) return;
      Gemm gemm(kernels, worker);
      for (Index part = 0; part < parts * parts; ++part) {
        const Range some = Range{0, rows}.part(part / parts, parts);
        Term term = whole;
        term.a = whole.a_is_transposed ? whole.a.from(0, some.begin) : whole.a.from(some.begin);
        const auto keep = [&](const Tile& tile) {
          const Index column = tile.panel * kPanel;
          for (Index row = 0; row < tile.rows.size(); ++row) {
            std::copy_n(tile.sums[0].row<float>(row), lesser(kPanel, width - column),
                        &result[(some.begin + tile.rows.begin + row) * width + column]);
          }
        };
        gemm.run(
            {.terms = {&term, 1},
             .rows = some.size(),
             .width = whole.b.is_plain() ? width : panels.end * kPanel,
             .panels = panels.part(part % parts, parts),
             .all_rows = rows,
             .epilogue = keep,
             .upcoming = [&] { return Upcoming{whole.b, whole.direction, panels.part((part + 1) % parts, parts)}; }});
      }
    });
    return result;
  }

  static Values run(const Values& a, const Weights& weights, Direction direction, Index parts = 1,
                    DType type = DType::kBf16) {
    const Index rows = std::ssize(a) / weights.depth(direction);
    const Tensor left(type, {rows, weights.depth(direction)}, a, Layout::kPadded);
    return run((direction == Direction::kForward ? x_wt : dy_w)(left.rows(), weights.matrix), rows, parts);
  }

  static std::shared_ptr<Runtime> runtime() {
    static const auto one_thread = Runtime::get({1, 1, {}});
    return one_thread;
  }

  static double tolerance() { return tier().int16 != nullptr ? 5e-4 : 2e-6; }

  // Sharing the work out must not change a bit.
  void check(const Weights& weights, Index rows, const std::string& name) {
    for (const Direction direction : kDirections) {
      SCOPED_TRACE(testing::Message() << name << ", " << rows << " rows of " << weights.matrix.out() << " x "
                                      << weights.matrix.in() << ", direction " << static_cast<int>(direction));
      const Values a = random.bf16(rows * weights.depth(direction));
      const Values got = run(a, weights, direction);
      const Format& format = weights.matrix.format();
      const bool skips_rounding =
          (rows <= kFewRows && format.code != Code::kBf16) || (format.has_offsets() && tier().int16 != nullptr);
      EXPECT_LT(relative_error(got, weights.product(a, direction)), skips_rounding ? 3e-3 : tolerance());
      EXPECT_TRUE(run(a, weights, direction, 2, DType::kF32) == got);
    }
  }

  void check_plain_and_packed(Index out, Index in, Index rows) {
    const Values values = random.bf16(out * in);
    for (const bool plain : {false, true}) check({tier(), values, out, in, plain}, rows, plain ? "plain" : "packed");
  }

  Index size_up_to(Index most) {
    return random.below(2) == 0 ? kPanel * (1 + random.below(most / kPanel)) : 1 + random.below(most);
  }

  Random random{11};
};

}  // namespace kt::test
