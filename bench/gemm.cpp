// Each tier's bare products, streaming weights from memory, beside oneDNN's matmul on prepacked weights.
//
// Names are MODEL/PROJECTION/DIRECTION/TIER. oneDNN gets a packed copy for each direction, and FP32 where the CPU has
// no BF16 instructions. The two take turns, so that noise hits both alike, and `speedup` is the median of their ratios.
#include <algorithm>
#include <chrono>
#include <dnnl.hpp>
#include <thread>

#include "common.h"
#include "moe/engine.h"
#include "moe/sweep.h"

namespace kt::bench {
namespace {

struct Product {
  Model model;
  Projection projection;
  Direction direction;

  Index depth() const { return makes_hidden(projection, direction) ? model.intermediate : model.hidden; }
  Index width() const { return makes_hidden(projection, direction) ? model.hidden : model.intermediate; }
  Index flops() const { return 2 * expert_count(model) * model.rows * depth() * width(); }
};

class Ours {
 public:
  Ours(const Product& product, const Kernels& kernels)
      : product_(product),
        weights_({expert_count(product.model), product.model.hidden, product.model.intermediate},
                 Runtime::get({0, 1, {}}), kernels),
        a_(kernels.operand, {product.model.rows + kRowMultiple, product.depth() + 32}),
        c_(DType::kF32, {product.model.rows, product.width() + 16}) {
    fill(weights_, product.projection, matrix_for(weights_.shape(), product.projection));
  }

  // As in oneDNN, each thread owns some columns of every expert's result.
  void operator()() const {
    Runtime::Lease lease(weights_.runtime());
    const Index threads = std::ssize(lease.plan().seats);
    lease.run("gemm", even_tasks(threads, 1), [&](Worker& worker) {
      Engine engine(weights_.kernels(), worker);
      while (const Task* task = worker.tasks.take()) {
        multiply(engine, Range{0, product_.width() / kPanel}.part(task->item, threads));
      }
    });
  }

 private:
  void multiply(Engine& engine, Range panels) const {
    const Index rows = product_.model.rows;
    const Projection projection = product_.projection;
    const Streaming stage{weights_, {&projection, 1}, product_.direction};
    Queues queue(1);
    for (Index expert = 0; expert < weights_.shape().experts; ++expert)
      queue[0].push_back({0, expert, {0, rows}, panels});
    Dispatcher dispatcher(queue);
    TaskStream tasks(dispatcher, 0);
    while (const Task* task = tasks.take()) {
      Sweep sweep(stage, *task);
      do {
        for (Index panel = panels.begin; panel < panels.end; ++panel) {
          engine.multiply(
              sweep.strip(projection, panel),
              {a_.view().rows(), c_.view().rows().from(0, panel * kPanel), rows, !sweep.starts_depth(), rows},
              [&] { return sweep.strip_after(projection, panel, tasks); });
        }
      } while (sweep.advance());
    }
  }

  Product product_;
  ExpertWeights weights_;
  Tensor a_;
  Tensor c_;
};

using Memory = dnnl::memory;

dnnl::matmul::primitive_desc plan_matmul(const Product& product, Memory::data_type type, const dnnl::engine& engine) {
  const Memory::desc a({product.model.rows, product.depth()}, type, Memory::format_tag::ab);
  const Memory::desc b({product.depth(), product.width()}, type, Memory::format_tag::any);
  const Memory::desc c({product.model.rows, product.width()}, Memory::data_type::f32, Memory::format_tag::ab);
#if DNNL_VERSION_MAJOR < 3
  return {dnnl::matmul::desc(a, b, c), engine, true};
#else
  return {engine, a, b, c, dnnl::primitive_attr(), true};
#endif
}

// It first lets the other engine's spinning threads park.
double seconds_of(const auto& run) {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void race(benchmark::State& state, const Product& product, const Kernels& kernels) {
  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  const bool has_bf16 = available_tiers().front()->operand == DType::kBf16;
  const DType type = has_bf16 ? DType::kBf16 : DType::kF32;
  const auto plan = plan_matmul(product, has_bf16 ? Memory::data_type::bf16 : Memory::data_type::f32, engine);
  if (!plan) {
    state.SkipWithError("oneDNN has no such matmul here");
    return;
  }
  // The values are arbitrary, so they are as good as packed already. Both engines get huge pages.
  const Index packed_size = round_up(static_cast<Index>(plan.weights_desc().get_size()), kCacheLine) / size_of(type);
  const Tensor weights(type, {expert_count(product.model), packed_size});
  const Tensor rows(type, {product.model.rows, product.depth()});
  const Memory a(plan.src_desc(), engine, rows.view().data);
  const Memory c(plan.dst_desc(), engine);
  const dnnl::matmul matmul(plan);
  const auto onednn = [&] {
    for (Index expert = 0; expert < expert_count(product.model); ++expert) {
      const Memory b(plan.weights_desc(), engine, weights.view().rows().from(expert).data);
      matmul.execute(stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
    }
    stream.wait();
  };
  const Ours ours(product, kernels);
  onednn();
  ours();
  std::vector<double> speedups;
  for ([[maybe_unused]] auto iteration : state) {
    const double seconds = seconds_of(ours);
    state.SetIterationTime(seconds);
    speedups.push_back(seconds_of(onednn) / seconds);
  }
  std::ranges::sort(speedups);
  state.counters["FLOP"] = rate(product.flops());
  state.counters["speedup"] = speedups[speedups.size() / 2];
  state.SetLabel(concat(plan.impl_info_str(), has_bf16 ? " bf16" : " f32"));
}

void register_all() {
  constexpr int kTurns = 15;
  for (const Model& model : kModels) {
    for (const Projection projection : {kUp, kDown}) {
      for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
        const Product product{model, projection, direction};
        const std::string name = concat(model.name, "/", kProjectionNames[projection],
                                        direction == Direction::kForward ? "/forward/" : "/backward/");
        for (const Kernels* tier : available_tiers()) {
          benchmark::RegisterBenchmark((name + tier->name).c_str(),
                                       [=](benchmark::State& state) { race(state, product, *tier); })
              ->UseManualTime()
              ->Iterations(kTurns)
              ->Unit(benchmark::kMillisecond);
        }
      }
    }
  }
}

}  // namespace
}  // namespace kt::bench

int main(int argc, char** argv) { return kt::bench::run(argc, argv, kt::bench::register_all); }
