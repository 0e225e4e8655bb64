// The calls into the core that one step of LoRA training makes, for a simulation.
#pragma once

#include "support/simulation.h"

namespace kt::test {

struct ExpertSizes {
  Index count;
  Index top_k;
  Index intermediate;
  Index shared = 0;  // the intermediate size of the shared expert
};

struct AttentionSizes {
  Index heads;
  Index key_heads;
  Index key_width;
  Index value_width = key_width;
  bool has_gate = false;  // which the queries' projection computes too
  // Latent attention projects through these, and rotates only a part of each head.
  Index query_rank = 0;
  Index key_rank = 0;
  Index rotated = key_width;
};

// Of the layers that have the gated delta rule in place of attention.
struct DeltaSizes {
  Index layers = 0;
  Index key_heads = 0;
  Index value_heads = 0;
  Index width = 0;
};

struct ModelSizes {
  const char* name;
  Index layers;
  Index hidden;
  Index vocabulary;
  ExpertSizes experts;
  AttentionSizes attention;
  DeltaSizes delta{};
  Index dense_layers = 0;  // which have one feed-forward network in place of experts
  Index dense_intermediate = 0;
};

// Each runs forward and backward on one sequence, with FP32 adapters of rank 16. Expert e's share of the tokens follows
// 1 / (e + 1)^skew, as far as a token can choose it only once. A negative skew is the same from the last expert down.
void simulate_experts(Simulation& simulation, Index hidden, const ExpertSizes& sizes, Index tokens, double skew);
void simulate_step(Simulation& simulation, const ModelSizes& model, Index tokens, double skew);

}  // namespace kt::test
