// Each tier's three products, streaming from memory, beside oneDNN's matmul.
//
// Names are MODEL/PROJECTION/PRODUCT/TIER. oneDNN gets a prepacked copy of the weights for each direction, and FP32
// where the CPU has no BF16 instructions. Weight gradients are written as FP32. `speedup` is our speed as a multiple of
// oneDNN's.
#include "gemm/gemm.h"

#include <dnnl.hpp>

#include "common.h"

namespace kt::bench {
namespace {

enum class Kind : std::uint8_t { kXWt, kDyW, kDytX };

constexpr std::array kKindNames{"x_wt", "dy_w", "dyt_x"};

// One for each expert, of a [rows, depth] by a [depth, width].
struct Case {
  Model model;
  Projection projection;
  Kind kind;

  ExpertShape shape() const { return {expert_count(model), model.hidden, model.intermediate}; }
  Index out() const { return shape().out(projection); }
  Index in() const { return shape().in(projection); }
  bool is_gradient() const { return kind == Kind::kDytX; }
  Index rows() const { return is_gradient() ? out() : model.rows; }
  Index depth() const { return is_gradient() ? model.rows : (kind == Kind::kXWt ? in() : out()); }
  Index width() const { return kind == Kind::kXWt ? out() : in(); }
  Index results() const { return is_gradient() ? expert_count(model) : 1; }
  Index flops() const { return 2 * expert_count(model) * rows() * depth() * width(); }
};

class Ours {
 public:
  Ours(const Case& of, const Kernels& kernels)
      : case_(of),
        weights_(of.shape(), Runtime::get({0, 1, {}}), kernels),
        x_(of.is_gradient() ? DType::kBf16 : kernels.operand, {of.model.rows, of.in() + 32}),
        dy_(kernels.operand, {of.model.rows, of.out() + 32}),
        c_(DType::kF32, {of.results(), of.rows(), of.width() + 16}) {
    if (!of.is_gradient()) fill(weights_, of.projection, matrix_for(of.shape(), of.projection));
  }

  // As in oneDNN, each thread owns some columns of every expert's result.
  void operator()() const {
    Runtime::Lease lease(weights_.runtime());
    const Index threads = std::ssize(lease.plan().threads);
    lease.run("gemm", even_tasks(threads, 1), [&](Worker& worker) {
      Gemm gemm(weights_.kernels(), worker);
      while (const Task* task = worker.tasks.take()) {
        multiply(gemm, Range{0, case_.width() / kPanel}.part(task->item, threads));
      }
    });
  }

 private:
  Term term_of(Index expert) const {
    if (case_.is_gradient())
      return dyt_x(dy_.view().rows(), Matrix::plain(x_.view().rows(), case_.depth(), case_.in()));
    const Matrix matrix = weights_.matrix(0, expert, case_.projection);
    return case_.kind == Kind::kXWt ? x_wt(x_.view().rows(), matrix) : dy_w(dy_.view().rows(), matrix);
  }

  void multiply(Gemm& gemm, Range panels) const {
    const Index experts = weights_.shape().experts;
    for (Index expert = 0; expert < experts; ++expert) {
      const Term term = term_of(expert);
      gemm.run({.terms = {&term, 1},
                .rows = case_.rows(),
                .width = case_.width(),
                .panels = panels,
                .c = c_.view().matrix(expert % case_.results()),
                .upcoming = [&] { return Upcoming{term_of((expert + 1) % experts).b, term.direction, panels}; }});
    }
  }

  Case case_;
  ExpertWeights weights_;
  Tensor x_;
  Tensor dy_;
  Tensor c_;
};

using Memory = dnnl::memory;

dnnl::matmul::primitive_desc plan_matmul(const Case& of, Memory::data_type type, const dnnl::engine& engine) {
  using Tag = Memory::format_tag;
  const Memory::desc a({of.rows(), of.depth()}, type, of.is_gradient() ? Tag::ba : Tag::ab);
  const Memory::desc b({of.depth(), of.width()}, type, of.is_gradient() ? Tag::ab : Tag::any);
  const Memory::desc c({of.rows(), of.width()}, Memory::data_type::f32, Tag::ab);
#if DNNL_VERSION_MAJOR < 3
  return {dnnl::matmul::desc(a, b, c), engine, true};
#else
  return {engine, a, b, c, dnnl::primitive_attr(), true};
#endif
}

void race(benchmark::State& state, const Case& product, const Kernels& kernels) {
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
  const Tensor rows(type, {product.rows(), product.depth()});
  const Tensor results(DType::kF32, {product.results(), product.rows(), product.width()});
  const Memory a(plan.src_desc(), engine, rows.view().data);
  const dnnl::matmul matmul(plan);
  const auto onednn = [&] {
    for (Index expert = 0; expert < expert_count(product.model); ++expert) {
      const Memory b(plan.weights_desc(), engine, weights.view().rows().from(product.is_gradient() ? 0 : expert).data);
      const Memory c(plan.dst_desc(), engine, results.view().matrix(expert % product.results()).data);
      matmul.execute(stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
    }
    stream.wait();
  };
  take_turns(state, Ours(product, kernels), onednn);
  state.counters["FLOP"] = rate(product.flops());
  state.SetLabel(concat(products_of(kernels), " beside ", plan.impl_info_str(), has_bf16 ? " bf16" : " f32"));
}

void register_all() {
  for (const Model& model : kModels) {
    for (const Projection projection : {kUp, kDown}) {
      for (const Kind kind : {Kind::kXWt, Kind::kDyW, Kind::kDytX}) {
        const Case product{model, projection, kind};
        const std::string name =
            concat(model.name, "/", kProjectionNames[projection], "/", kKindNames[static_cast<int>(kind)], "/");
        for (const Kernels* tier : available_tiers())
          add_race(name + tier->name, [=](benchmark::State& state) { race(state, product, *tier); });
      }
    }
  }
}

}  // namespace
}  // namespace kt::bench

int main(int argc, char** argv) { return kt::bench::run(argc, argv, kt::bench::register_all); }
