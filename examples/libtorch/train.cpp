// Trains LoRA adapters so that frozen experts imitate a copy whose down projection has drifted.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "torch/experts.h"

namespace {

constexpr int kExperts = 4, kTopK = 2, kHidden = 64, kIntermediate = 96, kRank = 8, kTokens = 256, kSteps = 300;
constexpr double kLearningRate = 10;

at::Tensor random_stack(int out, int in) { return at::randn({kExperts, out, in}) / std::sqrt(in); }

kt::TorchLora new_adapter(int out, int in) {
  return {random_stack(kRank, in).set_requires_grad(true), at::zeros({kExperts, out, kRank}).set_requires_grad(true),
          2};
}

bool train() {
  at::manual_seed(0);
  const at::Tensor gate = random_stack(kIntermediate, kHidden);
  const at::Tensor up = random_stack(kIntermediate, kHidden);
  const at::Tensor down = random_stack(kHidden, kIntermediate);
  const kt::TorchExperts experts(gate, up, down);
  const kt::TorchExperts teacher(gate, up, down + at::bmm(random_stack(kHidden, 2), random_stack(2, kIntermediate)));
  const kt::TorchAdapters adapters{new_adapter(kIntermediate, kHidden), new_adapter(kIntermediate, kHidden),
                                   new_adapter(kHidden, kIntermediate)};
  float first = 0;
  float last = 0;
  for (int step = 0; step <= kSteps; ++step) {
    const at::Tensor x = at::randn({kTokens, kHidden});
    const auto [logits, ids] = at::randn({kTokens, kExperts}).topk(kTopK);
    const at::Tensor weights = logits.softmax(-1);
    const at::Tensor loss = at::mse_loss(experts(x, ids, weights, adapters), teacher(x, ids, weights));
    loss.backward();

    const at::NoGradGuard no_grad;
    for (const kt::TorchLora& lora : adapters) {
      for (const at::Tensor& factor : {lora.a, lora.b}) {
        factor.sub_(factor.grad(), kLearningRate);
        factor.mutable_grad().reset();
      }
    }
    last = loss.item<float>();
    if (step == 0) first = last;
    if (step % 50 == 0) std::printf("step %3d  loss %.5f\n", step, last);
  }
  return last < first / 4;
}

}  // namespace

int main() {
  try {
    return train() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
