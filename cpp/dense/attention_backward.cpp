// A task takes a bundle of a unit's panels through all their keys, and so owns those queries' gradients. The keys' and
// values' gradients are sums over the bundles. These take turns at each block of keys, in the order of the queue, which
// fixes the order of summation and needs no partial sums. Each panel of a block's columns has a turn of its own, so
// that many threads can follow each other closely through a unit.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <thread>

#include "dense/attention_pass.h"

namespace kt {
namespace {

class AttentionBackward : AttentionPass {
 public:
  AttentionBackward(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                    const View& log_sums, const View& grad_output, const AttentionGradients& gradients)
      : AttentionPass(runtime, kernels, attention, output, log_sums),
        grad_output_(grad_output),
        gradients_(gradients),
        turns_(batch * key_heads * key_blocks_ * turns_per_block_) {
    require_heads("grad_output", grad_output, attention.queries, value_width);
    require_heads("the queries' gradient", gradients.queries, attention.queries, key_width);
    require_heads("the keys' gradient", gradients.keys, attention.keys, key_width);
    require_heads("the values' gradient", gradients.values, attention.keys, value_width);
    require_per_query("deltas", gradients.deltas);
    for (Index sequence = 0; sequence < batch; ++sequence) {
      for (Index bundle = 0; bundle < bundles_; ++bundle) reaches_.push_back(find_reach(sequence, bundle));
    }
  }

  void run() {
    const Index slot_bytes =
        2 * operand_bytes(key_width) + operand_bytes(value_width) + sums_bytes(key_width) + sums_bytes(value_width);
    const auto prepare = [this](Index unit, Range keys) { prepare_block(unit, keys); };
    for_each_wave(slot_bytes, prepare, [this](Range units) {
      Queues bundles(1);
      for (Index bundle = bundles_ - 1; bundle >= 0; --bundle) {
        for (Index unit = units.begin; unit < units.end; ++unit)
          bundles[0].push_back({.item = unit, .panels = panels_of(bundle)});
      }
      const auto drain = [this](Worker& worker) {
        const KernelScope scope(kernels);
        while (const Task* task = worker.tasks.take()) differentiate(worker, task->item, task->panels);
      };
      lease.run("attention.backward", bundles, drain, std::bind_front(&AttentionBackward::estimate, this));
      const auto finish = [&](const Task& task) {
        finish_block(units.begin + task.rows.begin % units.size(), task.rows.begin / units.size() * kKeyBlock);
      };
      lease.for_each("attention.keys", even_tasks(units.size() * key_blocks_, 1), finish,
                     bytes_per_row(kKeyBlock * (key_width + value_width) * Index{sizeof(float) + sizeof(Bf16)}));
    });
  }

 private:
  static constexpr Index kBundle = 4;
  static constexpr Index kBundleQueries = kBundle * kPanel;
  // Not a power of two, which would put a tile's rows in a few cache sets.
  static constexpr Index kBundleStride = kBundleQueries + 32;

  // Of the queries, or of the output's gradient.
  struct Packed {
    Bf16 by_query[kBundle][kMaxHeadWidth * kPanel];                   // a column for each query
    Bf16 by_column[kMaxHeadWidth / kPanel][kBundleQueries * kPanel];  // a step of the depth for each
  };

  struct Space {
    float scores[kKeyBlock * kPanel];
    float grad_weights[kKeyBlock * kPanel];
    Bf16 grad_panel[kKeyBlock * kPanel];
    Bf16 staging[kMaxHeadWidth * kPanel];
    float log_sums[kBundle][kPanel];
    float deltas[kBundle][kPanel];
    float weights[kKeyBlock * kBundleStride];  // these two hold the operand type
    float grad_scores[kKeyBlock * kBundleStride];
    Packed queries;
    Packed grad_output;
    float grad_queries[kBundle][kMaxHeadWidth * kPanel];  // transposed
  };
  static_assert(sizeof(Space) <= kWorkerScratchBytes && kBundleQueries <= kInt16Depth);

  // A unit's scratch. The gradients are FP32, [block of keys][panel of columns][key][column].
  struct Slot {
    std::byte* keys;
    std::byte* key_columns;
    std::byte* values;
    std::byte* grad_keys;
    std::byte* grad_values;
  };

  Slot slot_of(Index unit) const {
    std::byte* next = slot(unit);
    const auto take = [&next](Index bytes) { return std::exchange(next, next + bytes); };
    return {take(operand_bytes(key_width)), take(operand_bytes(key_width)), take(operand_bytes(value_width)),
            take(sums_bytes(key_width)), take(sums_bytes(value_width))};
  }

  static Index panel_width(Index width, Index column) { return lesser(kPanel, padded(width) - column); }

  static Rows sums_at(std::byte* sums, Index width, Index key, Index column) {
    const Index first = key / kKeyBlock * kKeyBlock * padded(width) + column * kKeyBlock;
    return Rows{sums, DType::kF32, panel_width(width, column)}.from(key % kKeyBlock, first);
  }

  Range panels_of(Index bundle) const { return {bundle * kBundle, lesser((bundle + 1) * kBundle, panels_per_unit())}; }

  // The blocks of keys from a bundle's first to its last.
  Range find_reach(Index sequence, Index bundle) const {
    Range reach{key_blocks_, 0};
    for (Index number = panels_of(bundle).begin; number < panels_of(bundle).end; ++number) {
      const Range keys = panel(sequence * key_heads, number).keys;
      if (keys.size() > 0)
        reach = {lesser(reach.begin, keys.begin / kKeyBlock), std::max(reach.end, ceil_div(keys.end, kKeyBlock))};
    }
    return reach;
  }

  const Range& reach_of(Index unit, Index bundle) const { return reaches_[unit / key_heads * bundles_ + bundle]; }

  // A window beside selected keys leaves most blocks of a reach unseen, and nothing should wait at those.
  bool reaches(Index unit, Index bundle, Index block) const {
    if (block < reach_of(unit, bundle).begin || block >= reach_of(unit, bundle).end) return false;
    if (!attention.selected) return true;
    for (Index number = panels_of(bundle).begin; number < panels_of(bundle).end; ++number) {
      for (Index key = block * kKeyBlock; key < (block + 1) * kKeyBlock; key += kPanel) {
        if (panel(unit, number).sees(key)) return true;
      }
    }
    return false;
  }

  // The next after `bundle` that reaches a block.
  Index next_bundle(Index unit, Index block, Index bundle) const {
    do --bundle;
    while (bundle >= 0 && !reaches(unit, bundle, block));
    return bundle;
  }

  Index first_turn(Index unit, Index block) const { return (unit * key_blocks_ + block) * turns_per_block_; }

  void prepare_block(Index unit, Range keys) {
    const Slot slot = slot_of(unit);
    copy_by_key(attention.keys, unit, keys, slot.keys);
    copy_by_column(attention.keys, unit, keys, slot.key_columns);
    copy_by_key(attention.values, unit, keys, slot.values);
    for (const auto& [sums, width] : {std::pair(slot.grad_keys, key_width), std::pair(slot.grad_values, value_width)})
      std::memset(sums_at(sums, width, keys.begin, 0).data, 0, kKeyBlock * padded(width) * sizeof(float));
    const Index block = keys.begin / kKeyBlock;
    std::fill_n(&turns_[first_turn(unit, block)], turns_per_block_, next_bundle(unit, block, bundles_));
  }

  void finish_block(Index unit, Index key) const {
    const Slot slot = slot_of(unit);
    for (const auto& [sums, target] :
         {std::pair(slot.grad_keys, &gradients_.keys), std::pair(slot.grad_values, &gradients_.values)}) {
      const Index width = target->shape[2];
      for (Index column = 0; column < width; column += kPanel) {
        const Index columns = lesser(kPanel, width - column);
        kernels.copy(sums_at(sums, width, key, column), key_rows(*target, unit, key).from(0, column),
                     lesser(kKeyBlock, key_count - key), columns, columns, 1);
      }
    }
  }

  void pack(const View& view, const QueryPanel& panel, Index place, Bf16* staging, Packed& packed) const {
    const Index width = view.shape[2];
    const Rows rows = staged(view, panel, staging);
    pack_queries(rows, width, panel, packed.by_query[place]);
    for (Index column = 0; column < width; column += kPanel) {
      kernels.pack_rows({rows.from(0, column), panel.queries.size(), lesser(kPanel, width - column),
                         packed.by_column[column / kPanel] + place * kPanel * panel_width(width, column), kPanel,
                         panel_width(width, column)});
    }
  }

  void load_panel(const QueryPanel& panel, Index place, Space& space) const {
    const Index count = panel.queries.size();
    for (const View* view : {&attention.queries, &grad_output_, &output}) prefetch(*view, panel);
    pack(attention.queries, panel, place, space.staging, space.queries);
    pack(grad_output_, panel, place, space.staging, space.grad_output);
    std::ranges::fill(space.log_sums[place], INFINITY);
    std::ranges::fill(space.deltas[place], 0.0F);
    std::copy_n(per_query(log_sums, panel), count, space.log_sums[place]);
    kernels.dense->dot_rows(rows_of(output, panel), rows_of(grad_output_, panel), count, value_width,
                            space.deltas[place]);
    std::copy_n(space.deltas[place], count, per_query(gradients_.deltas, panel));
    std::fill_n(space.grad_queries[place], key_width * kPanel, 0.0F);
  }

  // The places from the first panel to the last that see any of the kPanel keys from `key` on.
  static std::pair<Index, Index> places_seeing(std::span<const QueryPanel> panels, Index key) {
    const auto sees = [key](const QueryPanel& panel) { return panel.sees(key); };
    return {std::ranges::find_if(panels, sees) - panels.begin(),
            panels.rend() - std::find_if(panels.rbegin(), panels.rend(), sees)};
  }

  void differentiate(Worker& worker, Index unit, Range numbers) {
    Space& space = *reinterpret_cast<Space*>(worker.scratch);
    const Index bundle = numbers.begin / kBundle;
    std::array<QueryPanel, kBundle> all{};
    const std::span panels(all.data(), numbers.size());
    for (Index place = 0; place < numbers.size(); ++place)
      load_panel(panels[place] = panel(unit, numbers.begin + place), place, space);

    for (Index block = reach_of(unit, bundle).begin; block < reach_of(unit, bundle).end; ++block) {
      if (!reaches(unit, bundle, block)) continue;
      const Index block_end = (block + 1) * kKeyBlock;
      for (Range keys{0, block * kKeyBlock}; keys.end < block_end;) {
        keys = {keys.end, keys.end + kPanel};
        const auto [first, end] = places_seeing(panels, keys.begin);
        while (keys.end < block_end && places_seeing(panels, keys.end) == std::pair(first, end)) keys.end += kPanel;
        for (Index place = first; place < end; ++place) through_softmax(worker, unit, keys, panels[place], place);
        add_to_keys(worker, unit, bundle, keys, {first, end});
      }
    }

    for (Index place = 0; place < numbers.size(); ++place) {
      prefetch(gradients_.queries, panels[place]);
      write_transposed(space.grad_queries[place], gradients_.queries, panels[place], space.staging);
    }
  }

  void estimate(const Task& task, std::vector<Effort>& pieces) const {
    const Index bundle = task.panels.begin / kBundle;
    const Index queries = task.panels.size() * kPanel;
    pieces.push_back({.bytes = 2 * queries * (key_width + value_width) * size_of(DType::kBf16)});
    for (Index block = reach_of(task.item, bundle).begin; block < reach_of(task.item, bundle).end; ++block) {
      if (!reaches(task.item, bundle, block)) continue;
      pieces.push_back(product_effort(queries, 2 * key_width + value_width, kKeyBlock, 0));
      for (Index turn = first_turn(task.item, block); turn < first_turn(task.item, block + 1); ++turn)
        pieces.push_back({2 * kKeyBlock * queries * kPanel, 0, turn});
    }
  }

  Rows bundle_rows(float* memory, Index place) const {
    return Rows{memory, kernels.operand, kBundleStride}.from(0, place * kPanel);
  }

  // Recomputes one panel's weights, and takes their gradient back to the scores and the queries.
  void through_softmax(Worker& worker, Index unit, Range keys, const QueryPanel& panel, Index place) const {
    Space& space = *reinterpret_cast<Space*>(worker.scratch);
    const Slot slot = slot_of(unit);
    const auto tile = [](float* memory) { return Rows{memory, DType::kF32, kPanel}; };
    // Meanwhile, this panel's share of the sums that the bundle will add to is fetched.
    const auto share = [&](std::byte* sums, Index width) {
      if (kernels.tuning.lacks_fill_buffers) return Blocks();
      const Index bytes = kKeyBlock * padded(width) * size_of(DType::kF32) / kBundle;
      const Rows block = sums_at(sums, width, keys.begin / kKeyBlock * kKeyBlock, 0);
      return Blocks{static_cast<const std::byte*>(block.data) + place * bytes, 0, bytes, 1};
    };
    score(worker, slot.keys, keys, panel, space.queries.by_query[place], space.scores,
          share(slot.grad_keys, key_width));
    multiply(worker, by_key(slot.values, value_width, keys.begin), space.grad_output.by_query[place],
             tile(space.grad_weights), keys.size(), padded(value_width), false, share(slot.grad_values, value_width));
    kernels.dense->softmax_gradient({space.scores, space.grad_weights, keys.size(), attention.scale * kLog2E,
                                     attention.scale, space.log_sums[place], space.deltas[place],
                                     bundle_rows(space.weights, place), bundle_rows(space.grad_scores, place),
                                     space.grad_panel});
    multiply(worker, by_column(slot.key_columns, key_width, keys), space.grad_panel, tile(space.grad_queries[place]),
             key_width, keys.size(), true);
  }

  // With a block's last keys, it passes the turns on. There may be no places.
  void add_to_keys(Worker& worker, Index unit, Index bundle, Range keys, Range places) {
    Space& space = *reinterpret_cast<Space*>(worker.scratch);
    const Index block = keys.begin / kKeyBlock;
    const Index next = keys.end % kKeyBlock == 0 ? next_bundle(unit, block, bundle) : bundle;
    std::atomic<Index>* turn = &turns_[first_turn(unit, block)];
    // These rows serve one head's panels, and often have outliers that send them to floating point after all.
    const bool converts = places.size() > 0 && integers && kernels.int16->least_panels == 1;
    Int16Row codes[kKeyBlock];
    const auto add = [&](float* left, const Packed& right, std::byte* sums, Index width) {
      const LeftOperand a{bundle_rows(left, places.begin), converts ? codes : nullptr};
      const Index depth = places.size() * kPanel;
      if (converts) kernels.int16->pack(a.values, keys.size(), depth, codes);
      for (Index column = 0; column < width; column += kPanel, ++turn) {
        // The bundle whose turn it is came earlier in the queue, so some thread is running it.
        while (turn->load(std::memory_order_acquire) != bundle) std::this_thread::yield();
        if (depth > 0) {
          multiply(worker, a, right.by_column[column / kPanel] + places.begin * kPanel * panel_width(width, column),
                   sums_at(sums, width, keys.begin, column), keys.size(), depth, true);
        }
        turn->store(next, std::memory_order_release);
      }
    };
    add(space.weights, space.grad_output, slot_of(unit).grad_values, value_width);
    add(space.grad_scores, space.queries, slot_of(unit).grad_keys, key_width);
  }

  const View& grad_output_;
  const AttentionGradients& gradients_;
  const Index bundles_ = ceil_div(panels_per_unit(), kBundle);
  const Index key_blocks_ = ceil_div(key_count, kKeyBlock);
  const Index turns_per_block_ = ceil_div(key_width, kPanel) + ceil_div(value_width, kPanel);
  std::vector<Range> reaches_;
  std::vector<std::atomic<Index>> turns_;  // for each unit, block and panel, the bundle that may add to it
};

}  // namespace

void attention_backward(Runtime& runtime, const Kernels& kernels, const Attention& attention, const View& output,
                        const View& log_sums, const View& grad_output, const AttentionGradients& gradients) {
  AttentionBackward(runtime, kernels, attention, output, log_sums, grad_output, gradients).run();
}

}  // namespace kt
