#include "amx/emulator.h"

#include <cpuid.h>
#include <emmintrin.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <tuple>

#include "amx/decoder.h"

namespace kt::test {
namespace {

constexpr int kTiles = 8;
constexpr int kMostRows = 16;
constexpr int kMostBytes = 64;

// The configuration is kept as bytes, so that a mistake in the tier's own struct shows.
struct TileState {
  std::uint8_t config[64];
  alignas(64) std::uint32_t data[kTiles][kMostRows][kMostBytes / 4];

  int bytes(int tile) const { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }
  int rows(int tile) const { return config[48 + tile]; }
};

thread_local TileState state;

struct {
  std::atomic<Index> configurations, loads, stores, products, multiply_adds;
} counts;

void enforce(bool holds, const char* rule) {
  if (holds) return;
  for (const char* text : {"AMX fault: ", rule, "\n"}) std::ignore = write(STDERR_FILENO, text, std::strlen(text));
  _exit(128 + SIGILL);
}

void load_config(const std::uint8_t* config) {
  enforce(config[0] <= 1, "the palette is above 1");
  state = {};
  if (config[0] == 0) return;
  std::memcpy(state.config, config, sizeof(state.config));
  for (int byte = 2; byte < 16; ++byte) enforce(config[byte] == 0, "a reserved byte is set");
  for (int tile = 0; tile < 2 * kTiles; ++tile) {
    enforce(state.bytes(tile) <= kMostBytes, "a row has more than 64 bytes");
    enforce(state.rows(tile) <= kMostRows, "a tile has more than 16 rows");
    enforce((state.bytes(tile) == 0) == (state.rows(tile) == 0), "only one of a tile's sizes is zero");
    enforce(tile < kTiles || state.rows(tile) == 0, "a reserved byte is set");
  }
  ++counts.configurations;
}

void require_configured(int tile) {
  enforce(state.config[0] != 0, "the thread has no configuration");
  enforce(tile < kTiles && state.rows(tile) != 0, "a tile is not configured");
}

void move(int tile, std::uint8_t* memory, std::int64_t stride, bool store) {
  require_configured(tile);
  enforce(state.bytes(tile) % 4 == 0, "a row's bytes are not a multiple of 4");
  enforce(state.config[1] < state.rows(tile), "the start row is beyond the tile");
  for (int row = state.config[1]; row < state.rows(tile); ++row) {
    if (store) {
      std::memcpy(memory + row * stride, state.data[tile][row], state.bytes(tile));
    } else {
      std::memcpy(state.data[tile][row], memory + row * stride, state.bytes(tile));
    }
  }
  ++(store ? counts.stores : counts.loads);
}

void require_product(int c, int a, int b) {
  for (const int tile : {c, a, b}) {
    require_configured(tile);
    enforce(state.bytes(tile) % 4 == 0, "a row's bytes are not a multiple of 4");
  }
  enforce(c != a && c != b && a != b, "a product's tiles are not distinct");
  enforce(state.rows(c) == state.rows(a), "C and A differ in rows");
  enforce(state.bytes(c) == state.bytes(b), "C and B differ in columns");
  enforce(state.bytes(a) / 4 == state.rows(b), "A and B differ in depth");
}

// The products of four bytes with four signed ones. Sums wrap, as the hardware's do.
template <class Byte>
std::uint32_t dot_bytes(std::uint32_t a, std::uint32_t b) {
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8)
    sum += static_cast<Byte>(a >> shift) * static_cast<std::int8_t>(b >> shift);
  return sum;
}

void multiply_int8(int c, int a, int b) {
  require_product(c, a, b);
  for (int row = 0; row < state.rows(c); ++row) {
    for (int quad = 0; quad < state.rows(b); ++quad) {
      for (int column = 0; column < state.bytes(c) / 4; ++column)
        state.data[c][row][column] += dot_bytes<std::int8_t>(state.data[a][row][quad], state.data[b][quad][column]);
    }
  }
  ++counts.products;
  counts.multiply_adds += Index{state.rows(c)} * state.bytes(c) / 4 * state.bytes(a);
}

// Four words of a register, where XSAVE left them for the handler. A component that the header does not mark is zero,
// whatever its place holds. The offsets of the last two are Skylake's, the one CPU with AVX-512 and no VNNI.
std::uint32_t* quarter_of(int number, int quarter, std::uint8_t* saved) {
  constexpr int kHeader = 512;
  struct Component {
    int mark, offset, first_quarter, quarters;
  };
  constexpr Component kComponents[] = {{2, 160, 0, 1}, {4, 576, 1, 1}, {64, 1152, 2, 2}, {128, 1664, 0, 4}};
  const Component& part = kComponents[number >= 16 ? 3 : lesser(quarter, 2)];
  auto* const quarters = reinterpret_cast<std::uint32_t (*)[4]>(saved + part.offset);
  if ((saved[kHeader] & part.mark) == 0) std::memset(quarters, 0, 16 * sizeof(*quarters) * part.quarters);
  saved[kHeader] |= part.mark;
  return quarters[number % 16 * part.quarters + quarter - part.first_quarter];
}

void dot_vectors(const TileInstruction& instruction, std::uint8_t* saved) {
  for (int quarter = 0; quarter < (instruction.op == TileOp::kDotBytes ? 2 : 4); ++quarter) {
    std::uint32_t* const sums = quarter_of(instruction.tile, quarter, saved);
    const std::uint32_t* const a = quarter_of(instruction.a, quarter, saved);
    const std::uint32_t* const b = quarter_of(instruction.b, quarter, saved);
    for (int i = 0; i < 4; ++i) sums[i] += dot_bytes<std::uint8_t>(b[i], a[i]);
  }
}

// As the manual has it: the even and the odd products are summed apart, from zero, and then added to c.
void multiply(int c, int a, int b) {
  require_product(c, a, b);
  constexpr int kVectors = kMostBytes / sizeof(__m128);
  const auto even = [](__m128i pairs) { return _mm_castsi128_ps(_mm_slli_epi32(pairs, 16)); };
  const auto odd = [](__m128i pairs) { return _mm_castsi128_ps(_mm_slli_epi32(_mm_srli_epi32(pairs, 16), 16)); };
  for (int row = 0; row < state.rows(c); ++row) {
    __m128 sums[2][kVectors] = {};
    for (int pair = 0; pair < state.rows(b); ++pair) {
      const __m128i left = _mm_set1_epi32(static_cast<int>(state.data[a][row][pair]));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const __m128i right = reinterpret_cast<const __m128i*>(state.data[b][pair])[v];
        sums[0][v] += even(left) * even(right);
        sums[1][v] += odd(left) * odd(right);
      }
    }
    for (int v = 0; v < kVectors; ++v) reinterpret_cast<__m128*>(state.data[c][row])[v] += sums[0][v] + sums[1][v];
  }
  ++counts.products;
  counts.multiply_adds += Index{state.rows(c)} * state.bytes(c) / 4 * state.bytes(a) / 2;
}

void execute(const TileInstruction& instruction, const mcontext_t& context) {
  const greg_t* const registers = context.gregs;
  constexpr int kSlots[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                            REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  const auto value = [&](int number) -> greg_t {
    if (number == kNextInstruction) return registers[REG_RIP];
    return number == kNoRegister ? 0 : registers[kSlots[number]];
  };
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* memory = reinterpret_cast<std::uint8_t*>(value(instruction.base) + instruction.displacement);
  const greg_t scaled = value(instruction.index) * instruction.scale;
  switch (instruction.op) {
    case TileOp::kLoadConfig:
      return load_config(memory + scaled);
    case TileOp::kStoreConfig:
      std::memcpy(memory + scaled, state.config, sizeof(state.config));
      return;
    case TileOp::kRelease:
      state = {};
      return;
    case TileOp::kZero:
      require_configured(instruction.tile);
      std::memset(state.data[instruction.tile], 0, sizeof(state.data[0]));
      break;
    case TileOp::kLoad:
    case TileOp::kLoadStreamed:
    case TileOp::kStore:
      move(instruction.tile, memory, scaled, instruction.op == TileOp::kStore);
      break;
    case TileOp::kMultiply:
      multiply(instruction.tile, instruction.a, instruction.b);
      break;
    case TileOp::kMultiplyInt8:
      multiply_int8(instruction.tile, instruction.a, instruction.b);
      break;
    case TileOp::kDotBytes:
    case TileOp::kDotWideBytes:
      return dot_vectors(instruction, reinterpret_cast<std::uint8_t*>(context.fpregs));
  }
  state.config[1] = 0;
}

// A trap is slow, so one carries out a whole run of tile instructions. QEMU enters with a misaligned stack.
[[gnu::force_align_arg_pointer]] void on_illegal_instruction(int /*signal*/, siginfo_t* /*info*/, void* context) {
  constexpr unsigned kNearestWithoutDenormals = 0x9fc0;
  _mm_setcsr(kNearestWithoutDenormals);  // until the handler returns
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  greg_t* registers = machine.gregs;
  const greg_t first = registers[REG_RIP];
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  while (const auto instruction = decode_tile_instruction(reinterpret_cast<const std::uint8_t*>(registers[REG_RIP]))) {
    registers[REG_RIP] += instruction->length;
    execute(*instruction, machine);
  }
  if (registers[REG_RIP] == first) std::signal(SIGILL, SIG_DFL);
}

}  // namespace

// A hypervisor can hide AMX from CPUID, so the test is whether the system has enabled the tiles' state.
bool amx_is_emulated() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if ((ecx & bit_OSXSAVE) == 0) return true;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return (eax >> 17 & 3) != 3;
}

void install_amx_emulator() {
  struct sigaction action{};
  action.sa_sigaction = on_illegal_instruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

TileCounts take_tile_counts() {
  return {counts.configurations.exchange(0), counts.loads.exchange(0), counts.stores.exchange(0),
          counts.products.exchange(0), counts.multiply_adds.exchange(0)};
}

}  // namespace kt::test
