// Each of the active tier's choices that can be changed while it runs, raced against the choice that it has.
//
// Names are MODEL/TRIAL. A trial changes one thing in a copy of the tier's table, and `speedup` above 1 means that a
// layer's step is faster with the change. The trial `nothing` shows the noise.
#include "layer_step.h"

namespace kt::bench {
namespace {

struct Trial {
  const char* name;
  void (*change)(Kernels& kernels);
  bool applies = true;
};

void halve_steps(Kernels& kernels) {
  Tuning& tuning = kernels.tuning;
  for (auto* steps : {&tuning.in_place, &tuning.packed, &tuning.fused, &tuning.pipelined, &tuning.fed}) {
    for (Step& step : *steps) step.depth = round_up(step.depth / 2, kPanel);
  }
}

void deepen_steps(Kernels& kernels) {
  Tuning& tuning = kernels.tuning;
  for (auto* steps : {&tuning.in_place, &tuning.packed, &tuning.fused, &tuning.pipelined, &tuning.fed})
    std::ranges::fill(*steps, Step{});
}

#ifdef __x86_64__
// Some Xeons run their tiles at a higher clock while no 512-bit register is live.
void clear_registers_first(Kernels& kernels) {
  static const Kernels usual = kernels;
  kernels.multiply = [](const PanelProduct& product, Prefetcher& prefetcher) {
    asm volatile("vzeroupper");
    usual.multiply(product, prefetcher);
  };
  kernels.multiply_fed = [](const PanelProduct& product, const Feeder& feeder, Prefetcher& prefetcher) {
    asm volatile("vzeroupper");
    usual.multiply_fed(product, feeder, prefetcher);
  };
}
#endif

std::vector<Trial> trials() {
  const Kernels& tier = active_tier();
  return {
      {"nothing", [](Kernels&) {}},
      {"half_the_steps", halve_steps},
      {"deepest_steps", deepen_steps},
      {"half_the_rows_in_l2", [](Kernels& kernels) { kernels.tuning.resident_bytes /= 2; }},
      {"twice_the_rows_in_l2", [](Kernels& kernels) { kernels.tuning.resident_bytes *= 2; }},
      {"four_times_the_rows_in_l2", [](Kernels& kernels) { kernels.tuning.resident_bytes *= 4; }},
      {"odd_strides", [](Kernels& kernels) { kernels.tuning.colliding_a_stride = 2 * kCacheLine; }},
      {"any_strides", [](Kernels& kernels) { kernels.tuning.colliding_a_stride = 0; }},
      {"other_prefetch_level", [](Kernels& kernels) { kernels.tuning.stops_at_l2 ^= true; },
       tier.multiply_pipelined != nullptr},
      {"other_prefetching_pass", [](Kernels& kernels) { kernels.tuning.lacks_fill_buffers ^= true; }},
      {"not_fed", [](Kernels& kernels) { kernels.multiply_fed = nullptr; }, tier.multiply_fed != nullptr},
      {"not_pipelined", [](Kernels& kernels) { kernels.multiply_pipelined = nullptr; },
       tier.multiply_pipelined != nullptr},
      {"no_integers", [](Kernels& kernels) { kernels.int16 = nullptr; }, tier.int16 != nullptr},
#ifdef __x86_64__
      {"vzeroupper", clear_registers_first, tier.name == std::string_view("amx")},
#endif
  };
}

// One layer serves both sides, so they work on the same pages.
void race(benchmark::State& state, const Model& model, const Trial& trial) {
  Kernels kernels = active_tier();
  const LayerStep step(model, kernels);
  const auto usual = [&] {
    kernels = active_tier();
    step();
  };
  const auto changed = [&] {
    kernels = active_tier();
    trial.change(kernels);
    step();
  };
  take_turns(state, changed, usual);
  state.counters["FLOP"] = rate(step.flops());
}

void register_all() {
  for (const Model& model : kModels) {
    for (const Trial& trial : trials()) {
      if (trial.applies)
        add_race(concat(model.name, "/", trial.name), [=](benchmark::State& state) { race(state, model, trial); });
    }
  }
}

}  // namespace
}  // namespace kt::bench

int main(int argc, char** argv) { return kt::bench::run(argc, argv, kt::bench::register_all); }
