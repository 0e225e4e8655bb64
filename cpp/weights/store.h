// The one copy of a layer's frozen weights, whether they are experts or a linear layer.
#pragma once

#include <map>
#include <memory>
#include <shared_mutex>
#include <span>
#include <vector>

#include "quant/coded_matrix.h"
#include "weights/layout.h"

namespace kt {

// The memory of a layer's packed matrices: one allocation for each slice, on the nodes of its pool.
using Slot = std::vector<Pages>;

// Calls may come from any thread. They run on Runtime::loader(), so none waits for a step of another layer, or holds it
// up. Those that write wait until no step reads this layer.
//
// Filling needs no zeroed memory: it writes every byte that a product uses, padding included. Only the gaps between
// rows of blocks and between matrices keep what the slot held.
class WeightStore {
 public:
  // Reserves a slot. Every matrix and bias must be stored before the weights are used.
  WeightStore(LayerSpec spec, std::shared_ptr<Runtime> runtime, const Kernels& kernels);

  // `matrix` is [out, in], BF16 or FP32, with a unit stride in either dimension. It is quantised to the format.
  void store(Index expert, int projection, const View& matrix);
  // These two keep the codes and scales as they are. See split_gguf_rows for `rows` and `codebook`.
  void store_codes(Index expert, int projection, const CodedMatrix& matrix);
  void store_gguf(Index expert, int projection, const View& rows, const View& codebook);
  void store_bias(Index expert, int projection, const View& bias);
  // Into a dense BF16 [out, in].
  void unpack(Index expert, int projection, const View& matrix) const;
  std::vector<float> unpack_bias(Index expert, int projection) const;

  // The packed bytes, for a file or a device: one segment for each slice, then one for the biases. They last until
  // the next `exchange`.
  std::vector<std::span<const std::byte>> segments() const;
  // Takes each segment from its page-aligned offset in a file, whose pages all processes share. A later store copies
  // the pages that it writes, and leaves the file alone.
  void map(int file, std::span<const Index> offsets);

  // Untouched memory for this layout.
  Slot new_slot() const;
  // Gives up the layer's memory for `slot`, which may hold anything and be larger. Everything must be stored again.
  Slot exchange(Slot slot);

  // A step holds this while it reads matrices and biases. Throws, naming the first one that was never stored.
  [[nodiscard]] std::shared_lock<std::shared_mutex> lock_complete() const;
  Matrix matrix(int pool, Index expert, int projection) const {
    return layout_.matrix(pool, expert, projection, slot_[pool].data());
  }
  // Null if the layer has no biases.
  const float* bias(Index expert, int projection) const {
    return biases_.empty() ? nullptr : &biases_[layout_.bias_offset(expert, projection)];
  }

  const WeightLayout& layout() const { return layout_; }
  Runtime& runtime() const { return *runtime_; }
  const Kernels& kernels() const { return *kernels_; }
  Index bytes() const;

 protected:
  std::shared_mutex& mutex() const;  // of the weights; a forked child gets its own, as the parent's may be held

 private:
  // One matrix or bias, checked.
  struct Part {
    Index expert;
    int projection;
    const ProjectionSpec& spec;
    std::string name;
    Index number;  // in `stored_`
  };

  Part part(Index expert, int projection, bool is_bias) const;
  template <class Body>
  void for_each_block_row(Runtime::Lease& lease, const char* stage, const Part& part, const Body& body) const;
  void pack_codes(Runtime::Lease& lease, const Part& part, const CodedMatrix& matrix);
  void require_packed() const;
  void require_stored(const Part& part) const;
  void mark_stored(const Part& part, bool is_finite);
  void mark_all_stored(bool is_stored);

  WeightLayout layout_;
  std::shared_ptr<Runtime> runtime_;
  const Kernels* kernels_;
  std::unique_ptr<std::map<int, std::shared_mutex>> mutexes_ = std::make_unique<std::map<int, std::shared_mutex>>();
  Slot slot_;
  std::vector<float> biases_;
  std::vector<bool> stored_;  // [expert][projection][matrix, bias]; true of those that the layer does not hold
};

}  // namespace kt
