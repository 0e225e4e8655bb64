#include "dense/streams.h"

#include <algorithm>

#include "dense/tensors.h"
#include "dense/tokens.h"
#include "kernels/dense.h"

namespace kt {
namespace {

void require_count(Index streams) {
  require(streams > 0 && streams <= kMaxStreams, "a token must have from 1 to ", kMaxStreams, " streams, not ",
          streams);
}

// The matrices of a few tokens, each in a lane of its own.
class Sinkhorn {
 public:
  static constexpr Index kTokens = 4;
  typedef float Lanes __attribute__((vector_size(kTokens * sizeof(float))));  // NOLINT(modernize-use-using): for GCC
  using Matrices = std::array<Lanes, kMaxStreams * kMaxStreams>;

  Sinkhorn(Index size, Index steps, float epsilon) : size_(size), steps_(steps), epsilon_(epsilon) {}

  // Lanes without a token repeat the last one.
  void read(const View& view, Range tokens, Matrices& to) const {
    for (Index lane = 0; lane < kTokens; ++lane) {
      const float* from = view.rows().row<float>(lesser(tokens.begin + lane, tokens.end - 1));
      for (Index i = 0; i < size_ * size_; ++i) to[i][lane] = from[i];
    }
  }

  void write(const Matrices& from, Range tokens, const View& view) const {
    for (Index lane = 0; lane < tokens.size(); ++lane) {
      float* to = view.rows().row<float>(tokens.begin + lane);
      for (Index i = 0; i < size_ * size_; ++i) to[i] = from[i][lane];
    }
  }

  // `divisors` gets one for each step and line.
  void forward(Matrices& x, Lanes* divisors) const {
    for (Index step = 0; step < steps_; ++step) {
      for (Index line = 0; line < size_; ++line) {
        Lanes sum{};
        for (Index i = 0; i < size_; ++i) sum += x[place(step, line, i)];
        const Lanes factor = 1 / (divisors[step * size_ + line] = sum + epsilon_);
        for (Index i = 0; i < size_; ++i) x[place(step, line, i)] *= factor;
      }
    }
  }

  // Undoes the steps on `y` as it goes, so that no earlier matrix has to be kept.
  void backward(Matrices& y, const Lanes* divisors, Matrices& grad) const {
    for (Index step = steps_ - 1; step >= 0; --step) {
      for (Index line = 0; line < size_; ++line) {
        Lanes along{};
        for (Index i = 0; i < size_; ++i) along += grad[place(step, line, i)] * y[place(step, line, i)];
        const Lanes divisor = divisors[step * size_ + line];
        const Lanes factor = 1 / divisor;
        for (Index i = 0; i < size_; ++i) {
          const Index at = place(step, line, i);
          grad[at] = (grad[at] - along) * factor;
          y[at] *= divisor;
        }
      }
    }
  }

 private:
  // A line is a column in even steps, and a row in odd ones.
  Index place(Index step, Index line, Index i) const { return step % 2 == 0 ? i * size_ + line : line * size_ + i; }

  Index size_;
  Index steps_;
  float epsilon_;
};

}  // namespace

void mix_streams(Runtime& runtime, const Kernels& kernels, const WeightedStreams& first, const WeightedStreams& second,
                 const View& result) {
  const Index tokens = result.shape[0];
  const Index outputs = result.shape[1];
  const Index width = result.shape[2];
  require_count(outputs);
  require_bf16_rows("the result", result, {tokens, outputs, width});
  const auto check = [&](const WeightedStreams& term) {
    const Index inputs = term.weights ? term.streams.shape[1] : outputs;
    require_bf16_rows("streams", term.streams, {tokens, inputs, width});
    if (term.weights) require_dense("weights", term.weights, DType::kF32, {tokens, outputs, inputs});
  };
  check(first);
  if (second.streams) check(second);
  const auto of_token = [](const WeightedStreams& term, Index token) -> MixedRows {
    if (!term.streams) return {};
    return {term.weights ? term.weights.matrix(token).row<float>(0) : nullptr, term.streams.matrix(token),
            term.streams.shape[1]};
  };
  Runtime::Lease(runtime).for_each("streams", token_tasks(tokens, outputs * width), [&](const Task& task) {
    for (Index token = task.rows.begin; token < task.rows.end; ++token)
      kernels.dense->mix_rows(
          {{of_token(first, token), of_token(second, token)}, outputs, width, result.matrix(token)});
  });
}

void dot_streams(Runtime& runtime, const Kernels& kernels, const View& a, const View& b, const View& dots) {
  const Index tokens = a.shape[0];
  const Index count = a.shape[1];
  const Index width = a.shape[2];
  require_bf16_rows("a", a, {tokens, count, width});
  require_bf16_rows("b", b, {tokens, b.shape[1], width});
  require_dense("dots", dots, DType::kF32, {tokens, count, b.shape[1]});
  const bool widens = b.shape[1] > 1 && count * width * size_of(DType::kF32) <= kWorkerScratchBytes;
  Runtime::Lease(runtime).run("streams", token_tasks(tokens, b.shape[1] * width), [&](Worker& worker) {
    const Rows wide{worker.scratch, DType::kF32, width};
    while (const Task* task = worker.tasks.take()) {
      for (Index token = task->rows.begin; token < task->rows.end; ++token) {
        if (widens) {
          kernels.copy(a.matrix(token), wide, count, width, width, 1);
          kernels.dense->multiply_thin({{{wide, b.matrix(token), width}, {}}, count, b.shape[1], dots.matrix(token)});
          continue;
        }
        for (Index i = 0; i < count; ++i) {
          const Rows repeated{a.matrix(token).from(i).data, DType::kBf16, 0};
          kernels.dense->dot_rows(repeated, b.matrix(token), b.shape[1], width, dots.matrix(token).row<float>(i));
        }
      }
    }
  });
}

void gated_mean(Runtime& runtime, const Kernels& kernels, const View& streams, const View& gates, const View& mean,
                const View& grad_streams, const View& grad_gates) {
  const Index tokens = streams.shape[0];
  const Index count = streams.shape[1];
  const Index width = streams.shape[2];
  require_count(count);
  require_bf16_rows("streams", streams, {tokens, count, width});
  require_bf16_rows("gates", gates, {tokens, count, width});
  require_bf16_rows("the mean", mean, {tokens, width});
  if (grad_streams) {
    require_bf16_rows("the streams' gradient", grad_streams, {tokens, count, width});
    require_bf16_rows("the gates' gradient", grad_gates, {tokens, count, width});
  }
  Runtime::Lease(runtime).for_each("streams", token_tasks(tokens, count * width), [&](const Task& task) {
    for (Index token = task.rows.begin; token < task.rows.end; ++token) {
      kernels.dense->gated_mean({streams.matrix(token), gates.matrix(token), count, width, mean.rows().row<Bf16>(token),
                                 grad_streams ? grad_streams.matrix(token) : Rows(),
                                 grad_streams ? grad_gates.matrix(token) : Rows()});
    }
  });
}

void sinkhorn(Runtime& runtime, const View& matrices, Index steps, float epsilon, const View& grad_y,
              const View& result) {
  const Index tokens = matrices.shape[0];
  const Index size = matrices.shape[1];
  require_count(size);
  require(steps >= 0 && steps <= kMaxSinkhornSteps, "Sinkhorn's steps must be from 0 to ", kMaxSinkhornSteps);
  require_dense("matrices", matrices, DType::kF32, {tokens, size, size});
  require_dense("the result", result, DType::kF32, {tokens, size, size});
  if (grad_y) require_dense("grad_y", grad_y, DType::kF32, {tokens, size, size});
  const Sinkhorn iteration(size, steps, epsilon);
  Runtime::Lease(runtime).run("streams", token_tasks(tokens, steps * size * size), [&](Worker& worker) {
    static_assert(kMaxSinkhornSteps * kMaxStreams * sizeof(Sinkhorn::Lanes) <= kWorkerScratchBytes);
    auto* const divisors = reinterpret_cast<Sinkhorn::Lanes*>(worker.scratch);
    Sinkhorn::Matrices values{};
    Sinkhorn::Matrices grads{};
    while (const Task* task = worker.tasks.take()) {
      for (Index first = task->rows.begin; first < task->rows.end; first += Sinkhorn::kTokens) {
        const Range some{first, lesser(first + Sinkhorn::kTokens, task->rows.end)};
        iteration.read(matrices, some, values);
        iteration.forward(values, divisors);
        if (grad_y) {
          iteration.read(grad_y, some, grads);
          iteration.backward(values, divisors, grads);
        }
        iteration.write(grad_y ? grads : values, some, result);
      }
    }
  });
}

}  // namespace kt
