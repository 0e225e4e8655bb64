// Each instruction is a three-byte VEX prefix, an opcode of map 0F38, and a ModRM byte:
//
//   C4   [~R ~X ~B 00010]   [W ~vvvv L pp]   opcode   [mod reg rm]   ([scale index base])   (displacement)
#include "amx/decoder.h"

#include <cstring>

namespace kt::test {
namespace {

enum Prefix : std::uint8_t { kNone, k66, kF3, kF2 };

void decode_memory(const std::uint8_t* code, TileInstruction& instruction) {
  const int mod = code[4] >> 6;
  const bool has_sib = (code[4] & 7) == 4;
  const int base = code[has_sib ? 5 : 4] & 7;
  if (has_sib) {
    const int index = (code[5] >> 3 & 7) | (~code[1] >> 3 & 8);
    instruction.index = index == 4 ? kNoRegister : index;
    instruction.scale = 1 << (code[5] >> 6);
    ++instruction.length;
  }
  const bool has_base = mod != 0 || base != 5;
  instruction.base = has_base ? base | (~code[1] >> 2 & 8) : (has_sib ? kNoRegister : kNextInstruction);
  if (mod == 1) {
    instruction.displacement = (code[instruction.length++] ^ 0x80) - 0x80;
  } else if (mod == 2 || !has_base) {
    std::memcpy(&instruction.displacement, code + instruction.length, 4);
    instruction.length += 4;
  }
}

// This one has an EVEX prefix, here without a mask or a broadcast:
//
//   62   [~R ~X ~B ~R' 0010]   [0 ~vvvv 1 01]   [0 10 0 ~V' 000]   50   [11 reg rm]
std::optional<TileInstruction> decode_wide_dot(const std::uint8_t* code) {
  if ((code[1] & 15) != 2 || (code[2] & 0x87) != 5 || (code[3] & 0xf7) != 0x40 || code[4] != 0x50 || code[5] < 0xc0)
    return {};
  return TileInstruction{.op = TileOp::kDotWideBytes,
                         .length = 6,
                         .tile = (code[5] >> 3 & 7) | (~code[1] >> 4 & 8) | (~code[1] & 16),
                         .a = (code[5] & 7) | (~code[1] >> 2 & 24),
                         .b = (~code[2] >> 3 & 15) | (~code[3] & 8) << 1};
}

}  // namespace

std::optional<TileInstruction> decode_tile_instruction(const std::uint8_t* code) {
  if (code[0] == 0x62) return decode_wide_dot(code);
  if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x80) != 0) return {};
  const bool is_256_bits = (code[2] & 4) != 0;
  const int prefix = code[2] & 3;
  const int opcode = code[3];
  const bool in_memory = code[4] >> 6 != 3;
  const int rm = code[4] & 7;
  TileInstruction instruction{.length = 5, .tile = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), .b = ~code[2] >> 3 & 15};

  const bool dots_bytes = opcode == 0x50 && prefix == k66 && !in_memory;
  if (is_256_bits != dots_bytes) return {};
  if (dots_bytes || (!in_memory && ((opcode == 0x5c && prefix == kF3) || (opcode == 0x5e && prefix == kF2)))) {
    instruction.op = dots_bytes ? TileOp::kDotBytes : (opcode == 0x5c ? TileOp::kMultiply : TileOp::kMultiplyInt8);
    instruction.a = rm | (~code[1] >> 2 & 8);
    return instruction;
  }
  if (instruction.b != 0) return {};
  if (opcode == 0x4b && prefix != kNone && in_memory && rm == 4) {
    instruction.op = prefix == kF3 ? TileOp::kStore : (prefix == kF2 ? TileOp::kLoad : TileOp::kLoadStreamed);
  } else if (opcode == 0x49 && prefix <= k66 && in_memory && instruction.tile == 0) {
    instruction.op = prefix == kNone ? TileOp::kLoadConfig : TileOp::kStoreConfig;
  } else if (opcode == 0x49 && prefix == kNone && code[4] == 0xc0) {
    instruction.op = TileOp::kRelease;
  } else if (opcode == 0x49 && prefix == kF2 && !in_memory && rm == 0) {
    instruction.op = TileOp::kZero;
  } else {
    return {};
  }
  if (in_memory) decode_memory(code, instruction);
  return instruction;
}

}  // namespace kt::test
