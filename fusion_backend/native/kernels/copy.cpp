#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

// The work is cut into slices, each with its share of every pair. The parts of a concatenation
// then meet in the cache, and no two threads write to the same rows.
class Copy : public Step {
 public:
  Copy(const std::vector<OperandPair>& pairs, int threads) : Step(kernel_name("copy"), threads) {
    constexpr Index kSliceBytes = 128 << 10;
    Index bytes = 0;
    for (const auto& [from, to] : pairs) {
      to.expect("a destination", from.dtype);
      to.expect_shape("a destination", from.shape);
      Part part{reads(from), writes(to), Nest(to.shape, {to.strides, from.strides}), 1};
      if (to.count() == 0) continue;
      part.nest.enlarge_planes();
      part.nest.take_rows_from(1);
      bytes = std::min(bytes + to.count() * size_of(to.dtype), kMaxCount);
      parts_.push_back(std::move(part));
    }
    slices_ = parts_.size() > 1 ? round_up(ceil_div(bytes, kSliceBytes), threads) : threads;
    for (Part& part : parts_) part.grain = grain_of(part.nest);
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, slices_, [&](Index begin, Index end, int) {
      for (Index slice = begin; slice < end; ++slice) {
        for (const Part& part : parts_) copy_slice(frame, part, slice);
      }
    });
  }

 private:
  struct Part {
    Operand from, to;
    Nest nest;
    Index grain;  // a slice has a multiple of this many elements
  };

  // Whole rows where there are enough of them, and strips of rows for a transpose.
  Index grain_of(const Nest& nest) const {
    const Index lines_per_slice = nest.count() / nest.columns() / slices_;
    if (nest.column_stride(1) > 1 && lines_per_slice >= 32) return 16 * nest.columns();
    return lines_per_slice >= 4 ? nest.columns() : 1;
  }

  void copy_slice(const Frame& frame, const Part& part, Index slice) const {
    const Nest& nest = part.nest;
    const Index size = size_of(part.to.dtype);
    const auto start_of = [&](Index index) {
      if (index == 0 || index == slices_) return index == 0 ? 0 : nest.count();
      const Index grains = ceil_div(nest.count(), part.grain);
      return std::min(part_begin(grains, index, slices_) * part.grain, nest.count());
    };
    nest.for_each_patch(start_of(slice), start_of(slice + 1), [&](const Patch& patch) {
      copy_tile(nest.tile(1, patch, frame.data(part.from), size),
                nest.tile(0, patch, frame.data(part.to), size), patch.rows, patch.columns, size);
    });
  }

  std::vector<Part> parts_;
  Index slices_;
};

}  // namespace

StepPtr copy(const std::vector<OperandPair>& pairs, int threads) {
  return std::make_unique<Copy>(pairs, threads);
}

}  // namespace fusion::FUSION_ISA
