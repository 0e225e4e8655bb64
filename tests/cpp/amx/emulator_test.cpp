// The emulator itself: its decoder, its arithmetic and its rules.
#include "amx/emulator.h"

#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "amx/decoder.h"
#include "kernels/amx/instructions.h"

// What the assembler makes of one instruction, after a byte that holds its length.
#define KT_ASSEMBLE(text)                                                                                       \
  [] {                                                                                                          \
    const std::uint8_t* code = nullptr;                                                                         \
    asm(".pushsection .rodata\n1: .byte 3f - 2f\n2: " text "\n3: .popsection\nlea 1b(%%rip), %0" : "=r"(code)); \
    return code;                                                                                                \
  }()

namespace kt::test {
namespace {

using enum TileOp;

bool decodes_as(const std::uint8_t* assembled, TileInstruction wanted) {
  wanted.length = assembled[0];
  return decode_tile_instruction(assembled + 1) == wanted;
}

TEST(TileDecoder, ReadsTheAssemblersEncodings) {
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("tilerelease"), {.op = kRelease}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("tilezero %%tmm5"), {.op = kZero, .tile = 5}));
  EXPECT_TRUE(
      decodes_as(KT_ASSEMBLE("tdpbf16ps %%tmm7, %%tmm4, %%tmm1"), {.op = kMultiply, .tile = 1, .a = 4, .b = 7}));
  EXPECT_TRUE(
      decodes_as(KT_ASSEMBLE("tdpbssd %%tmm6, %%tmm5, %%tmm2"), {.op = kMultiplyInt8, .tile = 2, .a = 5, .b = 6}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("%{vex%} vpdpbusd %%ymm9, %%ymm3, %%ymm14"),
                         {.op = kDotBytes, .tile = 14, .a = 9, .b = 3}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("vpdpbusd %%zmm17, %%zmm10, %%zmm29"),
                         {.op = kDotWideBytes, .tile = 29, .a = 17, .b = 10}));
  EXPECT_TRUE(
      decodes_as(KT_ASSEMBLE("vpdpbusd %%zmm9, %%zmm20, %%zmm3"), {.op = kDotWideBytes, .tile = 3, .a = 9, .b = 20}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("ldtilecfg (%%rdi)"), {.op = kLoadConfig, .base = 7}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("ldtilecfg (%%r13)"), {.op = kLoadConfig, .base = 13}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("ldtilecfg 300(%%rip)"),
                         {.op = kLoadConfig, .base = kNextInstruction, .displacement = 300}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("sttilecfg -64(%%rsp)"), {.op = kStoreConfig, .base = 4, .displacement = -64}));
  EXPECT_TRUE(
      decodes_as(KT_ASSEMBLE("tileloadd (%%r12,%%rcx,1), %%tmm6"), {.op = kLoad, .tile = 6, .base = 12, .index = 1}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("tileloadd 8(,%%rbx,2), %%tmm0"),
                         {.op = kLoad, .index = 3, .scale = 2, .displacement = 8}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("tileloaddt1 (%%rbp,%%r12,4), %%tmm2"),
                         {.op = kLoadStreamed, .tile = 2, .base = 5, .index = 12, .scale = 4}));
  EXPECT_TRUE(decodes_as(KT_ASSEMBLE("tilestored %%tmm3, -4096(%%rax,%%r15,8)"),
                         {.op = kStore, .tile = 3, .base = 0, .index = 15, .scale = 8, .displacement = -4096}));
}

TEST(TileDecoder, LeavesOtherInstructionsAlone) {
  for (const std::uint8_t* code :
       {KT_ASSEMBLE("ud2"), KT_ASSEMBLE("%{vex%} vpdpbusd %%xmm2, %%xmm1, %%xmm0"),
        KT_ASSEMBLE("%{vex%} vpdpbusds %%ymm2, %%ymm1, %%ymm0"), KT_ASSEMBLE("tdpbusd %%tmm2, %%tmm1, %%tmm0"),
        KT_ASSEMBLE("vpdpbusd %%zmm2, %%zmm1, %%zmm0%{%%k1%}"), KT_ASSEMBLE("vpshufb %%xmm2, %%xmm1, %%xmm0")}) {
    EXPECT_FALSE(decode_tile_instruction(code + 1).has_value());
  }
}

class TileEmulator : public testing::Test {
 protected:
  void SetUp() override {
    if (!amx_is_emulated()) GTEST_SKIP() << "this CPU has AMX";
    install_amx_emulator();
  }
  void TearDown() override {
    if (amx_is_emulated()) amx::release_tiles();
  }

  // C is 2 x 3, A is 2 x 4, and B is 4 x 3.
  amx::Config config{.palette = 1, .start_row = 0, .reserved = {}, .row_bytes = {12, 8, 12}, .rows = {2, 2, 2}};
};

TEST_F(TileEmulator, MultipliesPairsAndFlushesDenormals) {
  const auto h = [](float value) { return to_bf16(value); };
  const Bf16 a[2][4] = {{h(1), h(2), h(3), h(-4)}, {h(0x1p-130F), h(0), h(0), h(0)}};
  const Bf16 b[2][3][2] = {{{h(1), h(10)}, {h(0x1p100F), h(0)}, {h(0), h(1)}},
                           {{h(100), h(1000)}, {h(0), h(0)}, {h(0), h(NAN)}}};
  float c[2][4] = {{0.5F, 0, 0, 7}, {1, 0, 0, 7}};
  amx::load_config(config);
  amx::load_tile<0>(c, sizeof(c[0]));
  amx::load_tile<1>(a, sizeof(a[0]));
  amx::load_tile<2, true>(b, sizeof(b[0]));
  take_tile_counts();
  amx::multiply_tiles<0, 1, 2>();
  amx::store_tile<0>(c, sizeof(c[0]));
  EXPECT_EQ(c[0][0], 0.5 + 1 + 20 + 300 - 4000);
  EXPECT_EQ(c[1][1], 0);
  EXPECT_TRUE(std::isnan(c[1][2])) << "0 x NaN";
  EXPECT_EQ(c[0][3], 7);
  EXPECT_EQ(take_tile_counts().multiply_adds, 2 * 4 * 3);
}

TEST_F(TileEmulator, EndsTheProcessWhereTheHardwareWouldFault) {
  const auto expect_fault = [this](const char* rule, void (*change)(amx::Config&),
                                   void (*then)() = amx::multiply_tiles<0, 1, 2>) {
    amx::Config changed = config;
    change(changed);
    EXPECT_DEATH((amx::load_config(changed), then()), rule);
  };
  expect_fault("palette", [](amx::Config& c) { c.palette = 2; });
  expect_fault("no configuration", [](amx::Config& c) { c.palette = 0; });
  expect_fault("reserved", [](amx::Config& c) { c.reserved[13] = 1; });
  expect_fault("64 bytes", [](amx::Config& c) { c.row_bytes[0] = 68; });
  expect_fault("16 rows", [](amx::Config& c) { c.rows[0] = 17; });
  expect_fault("only one", [](amx::Config& c) { c.rows[5] = 1; });
  expect_fault("not configured", [](amx::Config& c) { c.row_bytes[2] = c.rows[2] = 0; });
  expect_fault("multiple of 4", [](amx::Config& c) { c.row_bytes[1] = 10; });
  expect_fault("differ in rows", [](amx::Config& c) { c.rows[1] = 3; });
  expect_fault("differ in columns", [](amx::Config& c) { c.row_bytes[2] = 16; });
  expect_fault("differ in depth", [](amx::Config& c) { c.rows[2] = 3; });
  // No assembler encodes tdpbf16ps tmm0, tmm1, tmm1.
  expect_fault("distinct", [](amx::Config&) {}, [] { asm volatile(".byte 0xc4, 0xe2, 0x72, 0x5c, 0xc1"); });
  expect_fault("no configuration", [](amx::Config&) {}, [] { amx::release_tiles(), amx::zero_tile<0>(); });
}

TEST_F(TileEmulator, EachThreadHasItsOwnTiles) {
  amx::load_config(config);
  amx::Config elsewhere = config;
  std::thread([&] { amx::store_config(elsewhere); }).join();
  EXPECT_EQ(elsewhere.palette, 0);
}

TEST_F(TileEmulator, AnyOtherIllegalInstructionStillKills) {
  EXPECT_EXIT(asm volatile("ud2"), testing::KilledBySignal(SIGILL), "");
}

}  // namespace
}  // namespace kt::test
