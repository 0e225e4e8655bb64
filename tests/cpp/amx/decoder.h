#pragma once

#include <cstdint>
#include <optional>

namespace kt::test {

enum class TileOp : std::uint8_t {
  kLoadConfig,
  kStoreConfig,
  kRelease,
  kZero,
  kLoad,
  kLoadStreamed,
  kStore,
  kMultiply,
  kMultiplyInt8,
  // Not of tiles: vpdpbusd, on three registers of 256 or of 512 bits.
  kDotBytes,
  kDotWideBytes
};

// General registers have the numbers of their encodings: rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8 and so on.
inline constexpr int kNoRegister = -1;
inline constexpr int kNextInstruction = -2;

struct TileInstruction {
  TileOp op{};
  int length = 0;
  int tile = 0;
  int a = 0;  // a product's factors
  int b = 0;
  // The memory operand. To a load or a store, index x scale is the stride.
  int base = kNoRegister;
  int index = kNoRegister;
  int scale = 1;
  std::int32_t displacement = 0;

  bool operator==(const TileInstruction&) const = default;
};

// Nothing if the bytes are not one of the tile instructions above.
std::optional<TileInstruction> decode_tile_instruction(const std::uint8_t* code);

}  // namespace kt::test
