#pragma once

#include <utility>

#include "dense/scan.h"
#include "dense/scan_workspace.h"
#include "dense/tensors.h"

namespace kt::scan {

// A call's sizes, which its inputs are checked against.
struct Sizes {
  Index sequences = 0;
  Index length = 0;
  Index key_heads = 0;
  Index slices = 0;
  HeadShape head;

  explicit Sizes(const Call& call)
      : sequences(call.inputs.beta.shape[0]),
        length(call.inputs.beta.shape[1]),
        key_heads(call.inputs.query.shape[1]),
        slices(call.inputs.value.shape[1]) {
    const Tensors& inputs = call.inputs;
    require(inputs.query.dims == 3 && inputs.value.dims == 3 && inputs.beta.dims == 3 && inputs.taps.dims == 3,
            "query, value, beta and taps must have three dimensions");
    require(length > 0 && inputs.taps.shape[1] > 0, "the scan needs at least one token and one tap");
    const Index heads = inputs.beta.shape[2];
    require(key_heads > 0 && slices > 0 && heads > 0 && slices % key_heads == 0 && heads % slices == 0, "the ", heads,
            " value heads must be a multiple of the ", slices, " slices, and those of the ", key_heads, " key heads");
    head = {.key = inputs.query.shape[2],
            .value = inputs.value.shape[2] / (heads / slices),
            .group = heads / slices,
            .taps = inputs.taps.shape[1],
            .corrects = call.rule == Rule::kDelta,
            .decays_by_channel = static_cast<bool>(inputs.channel_decay)};
    for (const Index width : {head.key, head.value}) {
      require(width > 0 && width % kWidthMultiple == 0, "a head's width must be a multiple of ", kWidthMultiple,
              ", not ", width);
    }
    require(!head.decays_by_channel || (head.corrects && heads == key_heads),
            "a decay for each channel needs the delta rule, and a key head for each value head");
    require(head.decays_by_channel || !inputs.decay_weights, "decay_weights need a decay for each channel");
    require(!head.corrects || !inputs.skip, "the delta rule has no skip");
    require_tensors(inputs, false);
    require_states("saved", call.saved, segments() - 1);
  }

  // A run is one slice of one sequence.
  Index runs() const { return sequences * slices; }
  Index value_heads() const { return slices * head.group; }
  Index segments() const { return ceil_div(length, kSavedEvery); }
  Index chunks_in(Index segment) const { return ceil_div(lesser(kSavedEvery, length - segment * kSavedEvery), kChunk); }
  Range tokens_of(Index segment, Index chunk) const {
    const Index first = segment * kSavedEvery + chunk * kChunk;
    return {first, lesser(first + kChunk, length)};
  }

  void require_values(std::string_view name, const View& view) const {
    require_float_rows(name, view, {sequences * length, slices, head.values()});
  }

  void require_states(std::string_view name, const View& view, Index count = 1) const {
    const auto [rows, columns] = head.corrects ? std::pair(head.key, head.value) : std::pair(head.value, head.key);
    require_optional(name, view, {count * sequences * value_heads(), rows, columns});
  }

  void require_tensors(const Tensors& tensors, bool gradients) const {
    const Index keys = gradients ? slices : key_heads;
    const Index channels = 2 * keys * head.key + slices * head.values();
    const Index copies = gradients ? sequences : 1;
    require_float_rows("query", tensors.query, {sequences * length, keys, head.key});
    require_float_rows("key", tensors.key, {sequences * length, keys, head.key});
    require_values("value", tensors.value);
    require_values("gate", tensors.gate);
    if (head.decays_by_channel) {
      require_float_rows("log_decay", tensors.channel_decay, {sequences * length, slices, head.key});
    } else {
      require_dense("log_decay", tensors.log_decay, DType::kF32, {sequences, length, value_heads()});
    }
    require_dense("beta", tensors.beta, DType::kF32, {sequences, length, value_heads()});
    require_optional("taps", tensors.taps, {copies, head.taps, channels});
    require_optional("bias", tensors.bias, {copies, 1, channels});
    require_optional("decay_weights", tensors.decay_weights, {copies, 2, slices * head.key});
    require_optional("skip", tensors.skip, {copies, value_heads()});
    require_optional("norm_weight", tensors.norm_weight, {gradients ? runs() : 1, head.value});
    require_optional("history", tensors.history, {sequences, head.taps - 1, channels});
    require_states("state", tensors.state);
  }

  static void require_optional(std::string_view name, const View& view, std::initializer_list<Index> shape) {
    if (view) require_dense(name, view, DType::kF32, shape);
  }
};

}  // namespace kt::scan
