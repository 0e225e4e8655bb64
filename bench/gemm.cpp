// Each tier's bare products, streaming weights from memory, beside oneDNN's matmul on prepacked weights.
//
// Names are MODEL/PROJECTION/DIRECTION/ENGINE. oneDNN gets a packed copy for each direction, and FP32 where the CPU
// has no BF16 instructions.
#include <dnnl.hpp>

#include "common.h"
#include "moe/engine.h"

namespace kt::bench {
namespace {

struct Product {
  Model model;
  Projection projection;
  Direction direction;

  bool makes_hidden() const { return (projection == kDown) == (direction == Direction::kForward); }
  Index depth() const { return makes_hidden() ? model.intermediate : model.hidden; }
  Index width() const { return makes_hidden() ? model.hidden : model.intermediate; }
  Index flops() const { return 2 * expert_count(model) * model.rows * depth() * width(); }
};

void ours(benchmark::State& state, const Product& product, const Kernels& kernels) {
  const Model& model = product.model;
  const ExpertShape shape{expert_count(model), model.hidden, model.intermediate};
  ExpertWeights weights(shape, Runtime::get({0, 1, {}}), kernels);
  fill(weights, product.projection, matrix_for(shape, product.projection));
  const Tensor a(kernels.operand, {model.rows + kRowMultiple, product.depth() + 32});
  const Tensor c(DType::kF32, {model.rows, product.width() + 16});

  Runtime::Lease lease(weights.runtime());
  const Range panels{0, product.width() / kPanel};
  const Index threads = std::ssize(lease.plan().seats);
  const Index parts = product.makes_hidden() ? depth_parts(kernels, model.rows, product.depth()) : 1;
  // As in oneDNN, each thread owns some columns of every expert's result.
  const Queues queues = even_tasks(threads, 1);
  for ([[maybe_unused]] auto iteration : state) {
    lease.run("gemm", queues, [&](Worker& worker) {
      Engine engine(kernels, worker);
      while (const Task* task = worker.tasks.take()) {
        const Range own = panels.part(task->item, threads);
        const auto strip = [&](Index number) {
          const Index sweep = number / own.size();
          const Index panel = own.begin + number % own.size();
          return weights.strip(0, sweep / parts % shape.experts, product.projection, product.direction, panel)
              .part(sweep % parts, parts);
        };
        for (Index number = 0; number < shape.experts * parts * own.size(); ++number) {
          const Rows sums = c.view().rows().from(0, (own.begin + number % own.size()) * kPanel);
          engine.multiply(strip(number),
                          {a.view().rows(), sums, model.rows, number / own.size() % parts > 0, model.rows},
                          [&] { return strip(number + 1); });
        }
      }
    });
  }
  state.counters["FLOP"] = rate(product.flops());
}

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

void onednn(benchmark::State& state, const Product& product) {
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
  for ([[maybe_unused]] auto iteration : state) {
    for (Index expert = 0; expert < expert_count(product.model); ++expert) {
      const Memory b(plan.weights_desc(), engine, weights.view().rows().from(expert).data);
      matmul.execute(stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
    }
    stream.wait();
  }
  state.counters["FLOP"] = rate(product.flops());
  state.SetLabel(concat(plan.impl_info_str(), has_bf16 ? " bf16" : " f32"));
}

void register_all() {
  for (const Model& model : kModels) {
    for (const Projection projection : {kUp, kDown}) {
      for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
        const Product product{model, projection, direction};
        const std::string name = concat(model.name, "/", kProjectionNames[projection],
                                        direction == Direction::kForward ? "/forward/" : "/backward/");
        for (const Kernels* tier : available_tiers()) {
          add(name + tier->name, [=](benchmark::State& state) { ours(state, product, *tier); });
        }
        add(name + "onednn", [=](benchmark::State& state) { onednn(state, product); });
      }
    }
  }
}

}  // namespace
}  // namespace kt::bench

int main(int argc, char** argv) { return kt::bench::run(argc, argv, kt::bench::register_all); }
