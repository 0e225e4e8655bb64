// Quantised weights on every tier, against scalar definitions of the codes.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "kernels/panel_of.h"
#include "support/reference.h"
#include "support/tiers.h"

namespace kt::test {
namespace {

using Scale = ScaleType;

const std::vector<Format> kFormats{
    {Code::kFp8, Scale::kF32, 128, 128},    {Code::kFp8, Scale::kBf16, 1, 0},  {Code::kFp8, Scale::kE8M0, 24, 40},
    {Code::kFp8, Scale::kF32, 64, 24},      {Code::kInt8, Scale::kBf16, 1, 0}, {Code::kInt8, Scale::kF32, 64, 48},
    {Code::kInt4, Scale::kBf16, 1, 32},     {Code::kInt4, Scale::kF16, 1, 8},  {Code::kInt4, Scale::kBf16, 1, 96, true},
    {Code::kInt4, Scale::kF32, 1, 0, true}, {Code::kFp4, Scale::kE8M0, 1, 32},
};

std::string describe(const Format& format) {
  return concat("code ", static_cast<int>(format.code), " in groups of ", format.group_rows, " x ",
                format.group_columns);
}

double minifloat(Index code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = static_cast<int>(code >> mantissa_bits) % (1 << exponent_bits);
  const double fraction = std::ldexp(static_cast<double>(code % (1 << mantissa_bits)), -mantissa_bits);
  const double magnitude = std::ldexp((exponent > 0 ? 1 : 0) + fraction, std::max(exponent, 1) - bias);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

double value_of(Code code, Index bits, Index zero_point) {
  if (code == Code::kFp8) return minifloat(bits, 4, 3);
  if (code == Code::kFp4) return minifloat(bits, 2, 1);
  return static_cast<double>(code == Code::kInt8 ? static_cast<std::int8_t>(bits) : bits - zero_point);
}

// Writes a scale that is about `size`, of either sign where the type has one, and returns its value.
float draw_scale(Random& random, Scale type, double size, std::uint8_t* to) {
  const auto put = [to](auto bits) { std::memcpy(to, &bits, sizeof(bits)); };
  const auto scale = static_cast<float>(size * (0.5 + random.uniform()) * (random.below(4) == 0 ? -1 : 1));
  if (type == Scale::kF32) return put(scale), scale;
  if (type == Scale::kBf16) return put(to_bf16(scale)), to_float(to_bf16(scale));
  const int exponent = std::ilogb(scale);
  if (type == Scale::kE8M0) return put(static_cast<std::uint8_t>(exponent + 127)), std::ldexp(1.0F, exponent);
  const Index half = std::max(exponent + 15, 0) << 10 | random.below(1024) | random.below(2) << 15;
  return put(static_cast<std::uint16_t>(half)), static_cast<float>(minifloat(half, 5, 10));
}

// Random codes and scales, whose weights are at most about `size`.
struct RandomMatrix {
  RandomMatrix(Random& random, const Format& format, Index out, Index in, double size) {
    const Index bits = bits_of(format.code);
    const Index group_columns = format.group_columns > 0 ? format.group_columns : in;
    const Index groups = ceil_div(in, group_columns);
    const Index row_groups = ceil_div(out, format.group_rows);
    const Index row_bytes = ceil_div(in * bits, 8);
    const Index scale_bytes = size_of(format.scale_type);
    const auto bytes = [](std::vector<std::uint8_t>& memory, Index rows, Index columns) {
      memory.resize(rows * columns);
      return View::dense(memory.data(), DType::kU8, {rows, columns});
    };
    matrix = {bytes(codes, out, row_bytes), bytes(scales, row_groups, groups * scale_bytes),
              format.zero_points ? bytes(zero_points, out, groups) : View()};
    for (auto& zero_point : zero_points) zero_point = random.below(16);
    const double typical = format.code == Code::kFp8 ? 200 : (bits == 8 ? 127 : 8);
    std::vector<float> scale_values;
    scale_values.reserve(row_groups * groups);
    for (Index i = 0; i < row_groups * groups; ++i) {
      scale_values.push_back(draw_scale(random, format.scale_type, size / typical, &scales[i * scale_bytes]));
    }
    for (Index row = 0; row < out; ++row) {
      for (Index column = 0; column < in; ++column) {
        Index code = random.below(1 << bits);
        if (format.code == Code::kFp8 && code % 128 == 127) code -= 127;
        codes[row * row_bytes + column * bits / 8] |= code << column * bits % 8;
        const Index group = column / group_columns;
        const double value = value_of(format.code, code, format.zero_points ? zero_points[row * groups + group] : 8);
        const float scale = scale_values[row / format.group_rows * groups + group];
        weights.push_back(to_float(to_bf16(static_cast<float>(value) * scale)));
      }
    }
  }

  std::vector<std::uint8_t> codes, scales, zero_points;
  CodedMatrix matrix;
  Values weights;
};

Values unpacked(const Layer& layer, Projection projection) {
  const ExpertShape& shape = layer.weights().shape();
  const Tensor weights(DType::kBf16, {shape.out(projection), shape.in(projection)});
  layer.weights().unpack(0, projection, weights.view());
  return weights.values();
}

class Formats : public TierTest {
 protected:
  static Layer one_expert(const Format& format, Index hidden, Index intermediate, int pools = 1) {
    return Layer(
        {.experts = 1, .hidden = hidden, .intermediate = intermediate, .placement = {1, pools, {}}, .format = format},
        &tier());
  }

  // Replaces the problem's weights with random quantised ones, and runs it.
  static Results run(Problem& problem, const Format& format, int threads, int pools) {
    LayerConfig config = layer_config(problem, {.placement = {threads, pools, {}}});
    config.format = format;
    Layer layer(config, &tier());
    Random random(problem.spec.seed);
    const ExpertShape shape = problem.shape();
    for (const Projection projection : shape.projections()) {
      Values& weights = problem.weights[projection] = {};
      for (Index expert = 0; expert < shape.experts; ++expert) {
        const Index in = shape.in(projection);
        const RandomMatrix drawn(random, format, shape.out(projection), in, 1.5 / std::sqrt(in));
        layer.weights().store_codes(expert, projection, drawn.matrix);
        weights.insert(weights.end(), drawn.weights.begin(), drawn.weights.end());
      }
    }
    return run_layer(layer, problem);
  }
};

TEST_P(Formats, EveryWeightIsItsCodeTimesItsScaleRoundedToBf16) {
  Random random(1);
  for (const Format& format : kFormats) {
    Layer layer = one_expert(format, 139, 201, 3);
    for (const auto& [projection, size] : {std::pair{kGate, 1e-4}, {kDown, 1e3}}) {
      const ExpertShape& shape = layer.weights().shape();
      const RandomMatrix drawn(random, format, shape.out(projection), shape.in(projection), size);
      layer.weights().store_codes(0, projection, drawn.matrix);
      EXPECT_TRUE(unpacked(layer, projection) == drawn.weights) << describe(format);
    }
  }
}

TEST_P(Formats, BackwardMultipliesByTheSameWeights) {
  Random random(3);
  for (const Format& format : kFormats) {
    Layer layer = one_expert(format, 128, 192, 2);
    const RandomMatrix drawn(random, format, 128, 192, 1);
    layer.weights().store_codes(0, kDown, drawn.matrix);
    Values weights(drawn.weights.size());
    for (Index panel = 0; panel < 3; ++panel) {
      const Strip strip = layer.weights().strip(panel < 2 ? 0 : 1, 0, kDown, Direction::kBackward, panel);
      std::vector<Bf16> turned(2 * kBlockElements);
      Prefetcher nothing;
      tier().decode_turned(strip.weights, turned.data(), nothing);
      for (Index i = 0; i < std::ssize(turned); ++i) {
        const Index out = i / (2 * kPanel) * 2 + i % 2;
        weights[out * 192 + panel * kPanel + i / 2 % kPanel] = to_float(turned[i]);
      }
    }
    EXPECT_TRUE(weights == drawn.weights) << describe(format);
  }
}

TEST_P(Formats, MultiplyWideningGivesTheBitsOfMultiplyOnThePanel) {
  if (tier().multiply_widening == nullptr) GTEST_SKIP() << "this tier has only BF16 panels";
  constexpr Index kSize = 3 * kPanel;
  Random random(4);
  std::vector<Format> formats = kFormats;
  formats.emplace_back();
  Index rows = 0;
  for (const Format& format : formats) {
    Layer layer = one_expert(format, kSize, kSize);
    if (format.code == Code::kBf16) {
      layer.weights().store(0, kUp, Tensor(DType::kBf16, {kSize, kSize}, random.bf16(kSize * kSize)).view());
    } else {
      layer.weights().store_codes(0, kUp, RandomMatrix(random, format, kSize, kSize, 1).matrix);
    }
    for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
      const bool turned = direction == Direction::kBackward;
      if (format.code == Code::kBf16 && !turned) continue;
      ++rows;
      const bool accumulate = random.below(2) == 0;
      const CodedBlocks weights = layer.weights().strip(0, 0, kUp, direction, 1).weights;
      const Tensor a(DType::kF32, {rows, kSize}, random.floats(rows * kSize), Layout::kPadded);
      const Values old_c = random.floats(rows * kPanel);
      const Tensor got(DType::kF32, {rows, kPanel}, old_c, Layout::kPadded);
      const Tensor wanted(DType::kF32, {rows, kPanel}, old_c);
      std::vector<Bf16> scratch(kSize * kPanel);
      Prefetcher prefetcher(weights.blocks, 3 + random.below(16));
      tier().multiply_widening({a.rows(), nullptr, got.rows(), rows, kSize, kPanel, accumulate}, weights, turned,
                               prefetcher);
      const Bf16* panel = panel_of(tier(), weights, turned, scratch.data(), prefetcher);
      tier().multiply({a.rows(), panel, wanted.rows(), rows, kSize, kPanel, accumulate}, prefetcher);
      EXPECT_TRUE(got.values() == wanted.values() && got.surroundings_are_intact()) << describe(format) << ", " << rows;
    }
  }
}

TEST_P(Formats, OutputAndGradientsMeetTheContractWhenPoolsCutGroups) {
  for (const Format& format : kFormats) {
    Problem problem({.experts = 2, .hidden = 135, .intermediate = 197, .tokens = 9});
    const Results got = run(problem, format, 2, 3);
    EXPECT_EQ(mismatches(got, reference(problem)), "") << describe(format);
  }
}

TEST_P(Formats, ExpertsWithOneOrTwoRowsMeetTheContract) {
  for (const Format& format : kFormats) {
    Problem problem({.experts = 8, .top_k = 1, .hidden = 99, .intermediate = 70, .tokens = 12});
    for (Index slot = 0; slot < 12; ++slot) problem.expert_ids[slot] = slot % 8;
    Results got = run(problem, format, 1, 2);
    Results wanted = reference(problem);
    wanted.erase("grad_routing_weights");  // twelve sums that cancel
    EXPECT_EQ(mismatches(got, wanted), "") << describe(format);
  }
}

TEST_P(Formats, StripsOfSeveralDepthStepsWork) {
  for (const Format& format : {kFormats[0], kFormats[8]}) {
    Problem problem({.experts = 2, .top_k = 1, .hidden = 700, .intermediate = 40, .tokens = 9});
    problem.expert_ids = {0, 1, 1, 1, 1, 1, 1, 1, 1};
    Results got = run(problem, format, 1, 1);
    Results wanted = reference(problem);
    wanted.erase("grad_routing_weights");
    EXPECT_EQ(mismatches(got, wanted), "") << describe(format);
  }
}

// With many threads these rows are cut into 32 and 1, and the last must not take the path of an expert with one row.
TEST_P(Formats, BitsDoNotDependOnTheThreadCount) {
  Problem problem({.experts = 2, .top_k = 1, .hidden = 512, .intermediate = 64, .tokens = 35});
  problem.expert_ids.assign(35, 0);
  problem.expert_ids[3] = problem.expert_ids[20] = 1;
  EXPECT_TRUE(run(problem, kFormats[6], 1, 1) == run(problem, kFormats[6], 5, 1));
}

// The bounds are a tenth above what rounding to the nearest code gives for bell-shaped weights.
TEST_P(Formats, QuantisingIsAsAccurateAsTheCodeAllowsFromAnyLayout) {
  const std::vector<std::pair<Format, double>> cases{{kFormats[0], 0.030}, {kFormats[1], 0.030}, {kFormats[4], 0.007},
                                                     {kFormats[6], 0.092}, {kFormats[8], 0.100}, {kFormats[10], 0.125}};
  Random random(2);
  const Values weights = random.bf16(Index{131} * 75, 0.02);
  for (const auto& [format, bound] : cases) {
    Layer layer = one_expert(format, 131, 75, 2);
    layer.weights().store(0, kUp, Tensor(DType::kBf16, {75, 131}, weights, Layout::kPadded).view());
    layer.weights().store(0, kGate, Tensor(DType::kF32, {75, 131}, weights, Layout::kTransposed).view());
    EXPECT_LT(relative_error(unpacked(layer, kUp), weights), bound) << describe(format);
    EXPECT_TRUE(unpacked(layer, kUp) == unpacked(layer, kGate)) << describe(format);
  }
}

TEST_P(Formats, ZerosStayZerosAndWhatIsNotFiniteIsRefused) {
  for (const Format& format : {Format(), kFormats[0], kFormats[4], kFormats[6], kFormats[8], kFormats[10]}) {
    Layer layer = one_expert(format, 37, 3);
    const Values zeros(Index{3} * 37);
    layer.weights().store(0, kUp, Tensor(DType::kBf16, {3, 37}, zeros).view());
    EXPECT_TRUE(unpacked(layer, kUp) == zeros) << describe(format);
    for (const auto& [place, value] : {std::pair{0, NAN}, {50, INFINITY}, {110, -INFINITY}, {36, NAN}}) {
      Values weights = zeros;
      weights[place] = value;
      EXPECT_THROW(layer.weights().store(0, kUp, Tensor(DType::kBf16, {3, 37}, weights).view()), std::invalid_argument)
          << describe(format);
    }
  }
}

KT_FOR_EVERY_TIER(Formats);

}  // namespace
}  // namespace kt::test
