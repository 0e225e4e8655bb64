#include <algorithm>
#include <cmath>

#include "dense/attention_pass.h"
#include "dense/tensors.h"

namespace kt {
namespace {

class AttentionForward : AttentionPass {
 public:
  using AttentionPass::AttentionPass;

  void run() {
    if (attention.sinks) sinks_ = widened(kernels, "sinks", attention.sinks, key_heads * group, key_heads * group);
    const auto prepare = [this](Index unit, Range keys) {
      copy_by_key(attention.keys, unit, keys, slot(unit));
      copy_by_column(attention.values, unit, keys, slot(unit) + operand_bytes(key_width));
    };
    for_each_wave(operand_bytes(key_width) + operand_bytes(value_width), prepare, [this](Range units) {
      Queues queues(1);
      for (Index unit = units.begin; unit < units.end; ++unit) {
        for (Index number = panels_per_unit(); number > 0; --number)  // under a causal mask, the longest first
          queues[0].push_back({.item = unit, .panels = {number - 1, number}});
      }
      const auto drain = [this](Worker& worker) {
        const KernelScope scope(kernels);
        while (const Task* task = worker.tasks.take())
          attend(worker, task->item, panel(task->item, task->panels.begin));
      };
      const auto estimate = [this](const Task& task, std::vector<Effort>& pieces) {
        pieces.push_back(
            product_effort(kPanel, key_width + value_width, panel(task.item, task.panels.begin).keys.size(), 0));
      };
      lease.run("attention.forward", queues, drain, estimate);
    });
  }

 private:
  struct Space {
    float scores[kKeyBlock * kPanel];
    Bf16 weights[kKeyBlock * kPanel];
    float maxima[kPanel];
    float sums[kPanel];
    float factors[kPanel];
    Bf16 staging[kMaxHeadWidth * kPanel];
    Bf16 queries[kMaxHeadWidth * kPanel];
    float outputs[kMaxHeadWidth * kPanel];  // transposed
  };
  static_assert(sizeof(Space) <= kWorkerScratchBytes);

  void attend(Worker& worker, Index unit, const QueryPanel& panel) const {
    constexpr float kNoMaximum = -1e30F;
    Space& space = *reinterpret_cast<Space*>(worker.scratch);
    std::byte* const values = slot(unit) + operand_bytes(key_width);
    const Rows outputs{space.outputs, DType::kF32, kPanel};
    prefetch(attention.queries, panel);
    pack_queries(staged(attention.queries, panel, space.staging), key_width, panel, space.queries);
    prefetch(output, panel);
    std::ranges::fill(space.maxima, sinks_.empty() ? kNoMaximum : std::max(sinks_[panel.head] * kLog2E, kNoMaximum));
    std::ranges::fill(space.sums, sinks_.empty() ? 0.0F : 1.0F);
    if (panel.keys.size() == 0) std::fill_n(space.outputs, value_width * kPanel, 0.0F);

    for (Range keys{0, panel.keys.begin}; keys.end < panel.keys.end;) {
      keys = {keys.end, keys.end + kPanel};
      if (!panel.sees(keys.begin)) continue;
      while (keys.end % kKeyBlock != 0 && panel.sees(keys.end)) keys.end += kPanel;
      const bool accumulate = keys.begin > panel.keys.begin;
      score(worker, slot(unit), keys, panel, space.queries, space.scores);
      const bool moved = kernels.dense->softmax_step({space.scores, keys.size(), attention.scale * kLog2E, space.maxima,
                                                      space.sums, space.weights, space.factors});
      if (moved && accumulate) kernels.dense->scale_columns(space.outputs, value_width, space.factors);
      multiply(worker, by_column(values, value_width, keys), space.weights, outputs, value_width, keys.size(),
               accumulate);
    }

    float* const logarithms = per_query(log_sums, panel);
    for (Index i = 0; i < panel.queries.size(); ++i) {
      const bool sees_nothing = space.sums[i] == 0;
      space.factors[i] = sees_nothing ? 0 : 1 / space.sums[i];
      logarithms[i] = sees_nothing ? INFINITY : space.maxima[i] + std::log2(space.sums[i]);
    }
    kernels.dense->scale_columns(space.outputs, value_width, space.factors);
    write_transposed(space.outputs, output, panel, space.staging);
  }

  std::vector<float> sinks_;
};

}  // namespace

void attention_forward(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                       const View& log_sums) {
  AttentionForward(runtime, kernels, attention, output, log_sums).run();
}

}  // namespace kt
