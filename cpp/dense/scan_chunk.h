// What the parts of the scan hand each other for a chunk of tokens.
#pragma once

#include <vector>

#include "dense/scan_workspace.h"

namespace kt::scan {

// The scalars of one value head in one chunk, or their gradients.
struct Gates {
  PerToken log_alpha{};
  PerToken beta{};
};

// What the forward of a chunk leaves for its backward.
struct Chunk {
  struct Head {
    Gates gates;
    Block state;    // before the chunk
    Block reads;    // the readers times the state
    Block updates;  // U
  };

  // Only where each channel of the keys has a decay of its own. Each has a row for a token, and `scan_keys.h` fills it.
  struct ChannelDecays {
    Block softplus;
    Block derivatives;  // of the softplus
    Block alphas;
    Block before;
  };

  Chunk(const HeadShape& shape, Arena& arena)
      : readers_per_token(shape.corrects ? 2 : 1),
        convolved(arena.block(kChunk, shape.channels())),
        derivatives(arena.block(kChunk, shape.channels())),
        probes(arena.block(shape.corrects ? 2 * kChunk : 0, shape.key)),
        overlaps(arena.block(readers_per_token * kChunk, kChunk)),
        heads(shape.group) {
    if (shape.decays_by_channel) {
      readers = arena.block(2 * kChunk, shape.key);
      for (Block* block : {&writers, &decays.softplus, &decays.derivatives, &decays.alphas, &decays.before}) {
        *block = arena.block(kChunk, shape.key);
      }
    }
    for (Head& head : heads) {
      head.state = arena.block(shape.key, shape.value);
      head.reads = arena.block(readers_per_token * kChunk, shape.value);
      head.updates = arena.block(kChunk, shape.value);
    }
  }

  void resize(Index tokens) {
    count = convolved.rows = derivatives.rows = writers.rows = overlaps.columns = tokens;
    decays.softplus.rows = decays.derivatives.rows = decays.alphas.rows = decays.before.rows = tokens;
    probes.rows = readers.rows = overlaps.rows = readers_per_token * tokens;
    for (Head& head : heads) {
      head.reads.rows = readers.rows;
      head.updates.rows = tokens;
    }
  }

  Index readers_per_token;
  Index count = 0;
  Block convolved;    // query, key and values. Under the delta rule, each head's values become V - before K S
  Block derivatives;  // of the convolution's SiLU
  Block probes;       // the delta rule's Q above K, normalised
  Block readers;      // what the state is multiplied by: Q, and under the delta rule K below it
  Block writers;      // what the updates are multiplied by on their way into the state: K
  Block overlaps;     // each reader's product with each key
  PerToken query_factors{};
  PerToken key_factors{};
  ChannelDecays decays;
  std::vector<Head> heads;
};

// What the steps of a chunk's backward hand each other.
struct ChunkGradients {
  struct Head {
    Block state;  // after the chunk
    Block reads;  // that of O above that of beta (V - before K S), until they become that of `Chunk::Head::reads`
    PerToken after{};
  };

  ChunkGradients(const HeadShape& shape, Arena& arena) : convolved(arena.block(kChunk, shape.channels())) {
    for (Index head = 0; head < shape.group; ++head)
      heads.push_back({arena.block(shape.key, shape.value), arena.block(2 * kChunk, shape.value)});
  }

  Block convolved;
  std::vector<Head> heads;
};

// The gradients of what the value heads of a chunk share, summed over those. Two of them are transposed.
struct KeyGradients {
  explicit KeyGradients(const Toolkit& kit)
      : readers_turned(kit.block(kit.shape().key, 2 * kChunk)),
        writers_turned(kit.block(kit.shape().key, kChunk)),
        overlaps(kit.block(2 * kChunk, kChunk)),
        state_decays(kit.block(1, kit.shape().key)) {}

  Block readers_turned;
  Block writers_turned;
  Block overlaps;
  Block state_decays;  // of the last row of `ChannelDecays::before`
};

}  // namespace kt::scan
