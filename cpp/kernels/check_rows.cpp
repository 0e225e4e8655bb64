// Trials of the kernels that work on plain rows.
#include <algorithm>
#include <array>

#include "kernels/check_trial.h"
#include "kernels/delta.h"
#include "kernels/dense.h"

namespace kt::check {
namespace {

template <auto Pack>
void try_pack(Bench& bench) {
  for (const DType type : kFloatTypes) {
    (bench.kernels.*Pack)({bench.matrix(type, kOddColumns, kOddColumns), kOddColumns, kOddRows,
                           bench.bf16s(kBlockElements / 2), kPanel, kPanel / 2});
  }
}

void try_copy(Bench& bench) {
  for (const DType from : kFloatTypes) {
    const Rows source = bench.matrix(from, 2, kPanel);
    for (const DType to : kFloatTypes) {
      bench.kernels.copy(source, bench.matrix(to, 2, kPanel), 2, kOddColumns, kPanel, 0.3F);
    }
  }
}

void try_transpose(Bench& bench) {
  for (const DType from : kFloatTypes) {
    const Rows source = bench.matrix(from, kOddRows, kOddRows);
    for (const DType to : kFloatTypes) {
      bench.kernels.transpose(source, bench.matrix(to, kOddRows, kOddRows), kOddRows, kOddRows);
    }
  }
}

void try_drop(Bench& bench) {
  const std::uint32_t keys[] = {0x12345678, 0xfedcba98};
  for (const DType type : kFloatTypes) {
    bench.kernels.drop(bench.matrix(type, 2, kPanel), 2, kOddColumns, {keys, 5, 0x90000000});
  }
}

void try_sum_rows(Bench& bench) {
  constexpr Index kColumns = kPanel + kOddColumns;
  const float* const rows[] = {bench.floats(kColumns), bench.floats(kColumns), bench.floats(kColumns)};
  const float* weights = bench.floats(3);
  for (const DType type : kFloatTypes)
    bench.kernels.sum_rows(rows, weights, 3, kColumns, bench.matrix(type, 1, kColumns));
}

template <bool Backward>
void try_activations(Bench& bench) {
  using enum Activation::Kind;
  constexpr Index kRows = 2;
  const auto operand = [&] { return bench.matrix(bench.kernels.operand, kRows, kPanel); };
  const auto tile = [&] { return bench.floats(kRows * kPanel); };
  for (const Activation::Kind kind : {kSilu, kGeluTanh, kClampedSilu, kClampedSwish, kRelu2, kSoftcapped}) {
    const Activation activation{kind, 2, 1.702F};
    Bf16* saved = bench.bf16s(kRows * activation.saved_width());
    if constexpr (Backward) {
      bench.kernels.activate_backward(activation, {saved, tile(), tile(), bench.floats(kRows), kRows, operand(),
                                                   operand(), operand(), bench.floats(kRows)});
    } else {
      bench.kernels.activate(activation, {tile(), tile(), kRows, saved, operand()});
    }
  }
}

void try_delta(Bench& bench) {
  constexpr Index kRows = 7;
  constexpr Index kColumns = 15 * kWidthMultiple;  // takes every width of strip
  const delta::Algebra& algebra = *bench.kernels.dense->delta;
  const auto block = [&bench] { return delta::Block{bench.floats(kRows * kColumns), kRows, kColumns, kColumns}; };
  const delta::Block a = block();
  const delta::Block b = block();
  const delta::Scaled scaled{b, bench.floats(kRows)};
  delta::NextRows nothing;
  for (Index rows = 1; rows <= kRows; ++rows) {
    algebra.multiply(a.across(0, rows).transposed(), b, block().down(0, rows), scaled, nothing);
  }
  algebra.solve(a, block().down(0, 3));
  algebra.add({a, scaled.scales, 0}, scaled, block());
  algebra.times(a, b, block(), true);
  algebra.dots(a, b, bench.floats(kRows));
  *bench.floats(1) = algebra.dot(a, b);
  algebra.filter(a, b.down(0, 4), block().down(0, 4));
  const delta::Block derivatives = block();
  algebra.activate(delta::Gate::kSilu, block(), derivatives);
}

void try_softmax(Bench& bench) {
  constexpr Index kKeys = 6;
  const DenseKernels& dense = *bench.kernels.dense;
  const auto tile = [&bench] { return bench.floats(kKeys * kPanel); };
  const auto operand = [&bench] { return bench.matrix(bench.kernels.operand, kKeys, kPanel); };
  std::array<std::int32_t, kPanel> begin{};
  std::array<std::int32_t, kPanel> end{};
  for (std::int32_t i = 0; i < kPanel; ++i) end[i] = (begin[i] = i % 3) + i % 5;
  float* const scores = tile();
  float* const factors = bench.floats(kPanel);
  dense.mask_scores(scores, {0, kKeys}, {begin.data(), end.data(), nullptr});
  dense.softmax_step(
      {scores, kKeys, 1, bench.floats(kPanel), bench.floats(kPanel), bench.bf16s(kKeys * kPanel), factors});
  dense.softmax_gradient({scores, tile(), kKeys, 0.5F, 0.25F, bench.floats(kPanel), bench.floats(kPanel), operand(),
                          operand(), bench.bf16s(kKeys * kPanel)});
  std::fill_n(scores, kKeys * kPanel, 1.0F);
  dense.scale_columns(scores, kKeys, factors);
}

void try_tokens(Bench& bench) {
  constexpr Index kRows = 2;
  const DenseKernels& dense = *bench.kernels.dense;
  for (const DType type : kFloatTypes) {
    const auto rows = [&] { return bench.matrix(type, kRows, kOddColumns); };
    const Rows x = rows();
    float* const weights = bench.floats(kOddColumns);
    if (type == DType::kBf16) dense.dot_rows(x, x, kRows, kOddColumns, bench.floats(kRows));
    for (const bool other : {false, true}) {
      dense.normalise({x, weights, 0.5F, kRows, kOddColumns, rows(), other ? rows() : Rows()});
      dense.rotate({x, rows(), weights, weights + 1, kRows, kOddRows, kOddColumns, other, !other});
      const Score score = dense.score({rows(), kOddColumns, 3, 0.5F, other ? 2.0F : 0.0F, true, 8});
      std::ranges::copy(
          std::array{score.log_probability, score.entropy, score.mean_logit, static_cast<float>(score.best)},
          bench.floats(4));
    }
  }
}

constexpr Trial kRowTrials[] = {
    {"pack_rows", try_pack<&Kernels::pack_rows>},
    {"pack_columns", try_pack<&Kernels::pack_columns>},
    {"copy", try_copy},
    {"transpose", try_transpose},
    {"drop", try_drop},
    {"sum_rows", try_sum_rows},
    {"activate", try_activations<false>, kBf16Step},
    {"activate_backward", try_activations<true>, kBf16Step},
    {"softmax", try_softmax, kBf16Step},
    {"tokens", try_tokens, kBf16Step},
    {"delta", try_delta, kBf16Step},
};

}  // namespace

std::span<const Trial> row_trials() { return kRowTrials; }

}  // namespace kt::check
