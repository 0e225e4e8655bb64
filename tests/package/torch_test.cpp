#include <gtest/gtest.h>

#include "torch/experts.h"

namespace kt {
namespace {

constexpr int kExperts = 3, kHidden = 40, kIntermediate = 70, kRank = 9, kTokens = 50;

at::Tensor normal(at::IntArrayRef size, double deviation) {
  return (at::randn(size) * deviation).to(at::kBFloat16).to(at::kFloat);
}

TEST(TorchExperts, MatchesPlainAutogradWithAnAdapterLeftOut) {
  at::manual_seed(0);
  const std::array weights{normal({kExperts, kIntermediate, kHidden}, 0.15),
                           normal({kExperts, kIntermediate, kHidden}, 0.15),
                           normal({kExperts, kHidden, kIntermediate}, 0.15)};
  const at::Tensor ids = at::randint(kExperts, {kTokens, 2}, at::kLong);
  const at::Tensor grad_output = normal({kTokens, kHidden}, 1);
  const std::vector leaves{normal({kTokens, kHidden}, 1),
                           normal({kTokens, 2}, 1),
                           normal({kExperts, kRank, kHidden}, 0.15),
                           normal({kExperts, kIntermediate, kRank}, 0.1),
                           normal({kExperts, kRank, kIntermediate}, 0.15),
                           normal({kExperts, kHidden, kRank}, 0.1)};
  std::vector<at::Tensor> ours;
  std::vector<at::Tensor> plain;
  for (const at::Tensor& leaf : leaves) {
    ours.push_back(leaf.clone().set_requires_grad(true));
    plain.push_back(leaf.to(at::kDouble).set_requires_grad(true));
  }

  // The experts are a temporary: the graph must keep them.
  const at::Tensor got = TorchExperts(weights[0], weights[1], weights[2])(
      ours[0], ids, ours[1], {{{}, {ours[2], ours[3], 2}, {ours[4], ours[5], 3}}});
  got.backward(grad_output);

  const auto project = [&](const at::Tensor& stack, const at::Tensor& rows) {
    return at::matmul(stack.to(at::kDouble).index({ids}), rows);
  };
  const at::Tensor x = plain[0].view({kTokens, 1, kHidden, 1});
  const at::Tensor hidden = at::silu(project(weights[0], x)) * project(weights[1] + 2 * plain[3].bmm(plain[2]), x);
  const at::Tensor want =
      (project(weights[2] + 3 * plain[5].bmm(plain[4]), hidden).squeeze(-1) * plain[1].unsqueeze(-1)).sum(1);
  want.backward(grad_output.to(at::kDouble));

  const auto error = [](const at::Tensor& a, const at::Tensor& b) {
    return ((a - b).norm() / b.norm()).item<double>();
  };
  EXPECT_LT(error(got, want), 0.006);
  for (std::size_t i = 0; i < leaves.size(); ++i) EXPECT_LT(error(ours[i].grad(), plain[i].grad()), 0.006) << i;
}

}  // namespace
}  // namespace kt
