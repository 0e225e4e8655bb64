// A second opinion on the products: oneDNN's matmul, on the same BF16 values.
#include <dnnl.hpp>

#include "support/panel.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

Values matmul_as(DType type, const Values& a, const Values& b, Index rows, Index depth) {
  using dnnl::memory;
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto wrap = [&](const Tensor& tensor) {
    const View view = tensor.view();
    const auto data_type = view.type == DType::kBf16 ? memory::data_type::bf16 : memory::data_type::f32;
    return memory({{view.shape[0], view.shape[1]}, data_type, memory::format_tag::ab}, engine, view.data);
  };
  const Tensor tensors[] = {{type, {rows, depth}, a}, {type, {depth, kPanel}, b}, {DType::kF32, {rows, kPanel}}};
  const memory source = wrap(tensors[0]);
  const memory weights = wrap(tensors[1]);
  const memory result = wrap(tensors[2]);
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc plan(engine, source.get_desc(), weights.get_desc(), result.get_desc());
#else
  const dnnl::matmul::primitive_desc plan({source.get_desc(), weights.get_desc(), result.get_desc()}, engine);
#endif
  dnnl::stream stream(engine);
  dnnl::matmul(plan).execute(stream, {{DNNL_ARG_SRC, source}, {DNNL_ARG_WEIGHTS, weights}, {DNNL_ARG_DST, result}});
  stream.wait();
  return tensors[2].values();
}

// oneDNN has no BF16 matmul below AVX-512.
Values matmul(const Values& a, const Values& b, Index rows, Index depth) {
  try {
    return matmul_as(DType::kBf16, a, b, rows, depth);
  } catch (const dnnl::error& error) {
    if (error.status != dnnl_unimplemented) throw;
    return matmul_as(DType::kF32, a, b, rows, depth);
  }
}

using OneDnn = TierTest;

TEST_P(OneDnn, AgreesOnPackedAndOnTransposedWeights) {
  const KernelScope scope(tier());
  Random random(3);
  for (const auto& [rows, depth] : {std::pair<Index, Index>{1, kMaxDepthStep}, {19, 5 * kPanel}, {70, 2 * kPanel}}) {
    const Values a = random.bf16(rows * depth);
    const Values b = random.bf16(depth * kPanel);
    const Values wanted = matmul(a, b, rows, depth);
    const Tensor left(tier().operand, {rows, depth}, a);
    const auto error_with = [&, rows = rows, depth = depth](const Tensor& panel) {
      const Tensor c(DType::kF32, {rows, kPanel});
      Prefetcher nothing;
      tier().multiply({left.rows(), panel.as<Bf16>(), c.rows(), rows, depth, kPanel, false}, nothing);
      return relative_error(c.values(), wanted);
    };

    // Forward, the weights are [out, in] and b is their transpose.
    const Tensor packed(DType::kBf16, {depth * kPanel});
    const Tensor forward_weights(DType::kBf16, {kPanel, depth}, transposed(b, depth, kPanel));
    tier().pack_columns({forward_weights.rows(), depth, kPanel, packed.as<Bf16>(), depth, kPanel});
    EXPECT_LT(error_with(packed), 2e-6) << rows;

    // Backward, b is the weights themselves, packed as for forward.
    const Tensor backward_weights(DType::kBf16, {depth, kPanel}, b);
    for (Index out = 0; out < depth; out += kPanel) {
      tier().pack_columns(
          {backward_weights.rows().from(out), kPanel, kPanel, packed.as<Bf16>() + out * kPanel, kPanel, kPanel});
    }
    const Tensor panel(DType::kBf16, {depth * kPanel});
    Prefetcher nothing;
    tier().pack_blocks({blocks_of(packed, depth / kPanel)}, true, panel.as<Bf16>(), nothing);
    EXPECT_LT(error_with(panel), 2e-6) << rows;
  }
}

KT_FOR_EVERY_TIER(OneDnn);

}  // namespace
}  // namespace kt::test
