#include <atomic>

#include "core/parallel.h"
#include "kernels/ids.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr Index kBlock = 512;

class Take : public Step {
 public:
  Take(const Operand& source, const std::vector<TakeIndex>& indices, bool wrap, const Operand& out,
       int threads)
      : Step(kernel_name("take"), threads),
        source_(source),
        out_(writes(out)),
        indices_(indices),
        wrap_(wrap) {
    source.expect("source", out.dtype);
    source.expect_shape("source", out.shape);
    std::vector<Dims> strides{out.strides, source.strides};
    Operand reach = source;
    for (const auto& [index, size, stride] : indices) {
      reads(index).expect_shape("an index", out.shape);
      strides.push_back(index.strides);
      reach.shape.push_back(size);
      reach.strides.push_back(stride);
    }
    reach.validate();
    reads(reach);
    nest_ = Nest(out.shape, strides);
    nest_.enlarge_planes();
    for (int operand = kFirstIndex; operand < std::ssize(strides); ++operand) {
      same_in_each_row_ &= nest_.row_stride(operand) == 0;
      same_in_each_column_ &= nest_.column_stride(operand) == 0;
    }
  }

  void run(const Frame& frame) const override {
    std::atomic<bool> failed = false;
    parallel_for(threads_, nest_.count(), [&](Index begin, Index end, int) {
      nest_.for_each_patch(begin, end, [&](const Patch& patch) {
        const bool whole_rows = same_in_each_column_ && patch.columns > 1;
        if (!(whole_rows ? take_rows(frame, patch) : take_elements(frame, patch))) failed = true;
      });
    });
    if (failed) report(first_bad_id(frame));
  }

 private:
  enum { kOut, kSource, kFirstIndex };

  // How far the indices lead from the source, along the patch's first column or its first row.
  bool find_distances(const Frame& frame, const Patch& patch, bool down, Index count,
                      Index* distances) const {
    std::fill_n(distances, count, 0);
    int operand = kFirstIndex;
    for (const TakeIndex& entry : indices_) {
      const Index step = down ? nest_.row_stride(operand) : nest_.column_stride(operand);
      const Index size = entry.size, stride = entry.stride, turn = wrap_ ? size : 0;
      const bool inside = with_type(entry.index.dtype, [&]<class T>(T) {
        const T* stored = frame.data<T>(entry.index) + nest_.offset(operand, patch);
        for (Index i = 0; i < count; ++i) {
          Index id = to_id(stored[i * step]);
          id += id < 0 ? turn : 0;
          if (!is_inside(id, size)) return false;
          distances[i] += id * stride;
        }
        return true;
      });
      if (!inside) return false;
      ++operand;
    }
    return true;
  }

  bool take_rows(const Frame& frame, Patch patch) const {
    const Index size = size_of(out_.dtype), end = patch.row + patch.rows;
    Index distances[kBlock];
    while (patch.row < end) {
      const Index count = std::min(kBlock, end - patch.row);
      if (!find_distances(frame, patch, true, count, distances)) return false;
      const Tile from = nest_.tile(kSource, patch, frame.data(source_), size);
      const Tile to = nest_.tile(kOut, patch, frame.data(out_), size);
      for (Index i = 0; i < count; ++i) {
        std::byte* row =
            static_cast<std::byte*>(from.data) + (i * from.row_stride + distances[i]) * size;
        std::byte* target = static_cast<std::byte*>(to.data) + i * to.row_stride * size;
        if (from.column_stride == 1 && to.column_stride == 1) {
          std::memmove(target, row, patch.columns * size);
        } else {
          copy_tile({row, 0, from.column_stride}, {target, 0, to.column_stride}, 1, patch.columns,
                    size);
        }
      }
      patch.row += count;
    }
    return true;
  }

  bool take_elements(const Frame& frame, const Patch& patch) const {
    const Index from_stride = nest_.column_stride(kSource), to_stride = nest_.column_stride(kOut);
    Index distances[kBlock];
    for (Index column = 0; column < patch.columns; column += kBlock) {
      const Index count = std::min(kBlock, patch.columns - column);
      for (Index row = 0; row < patch.rows; ++row) {
        const Patch line{patch.plane, patch.row + row, patch.column + column, 1, count};
        if (row == 0 || !same_in_each_row_) {
          if (!find_distances(frame, line, false, count, distances)) return false;
          for (Index i = 0; i < count; ++i) distances[i] += i * from_stride;
        }
        with_size(size_of(out_.dtype), [&]<class T>(T) {
          const T* from = frame.data<T>(source_) + nest_.offset(kSource, line);
          T* to = frame.data<T>(out_) + nest_.offset(kOut, line);
#pragma GCC unroll 4
          for (Index i = 0; i < count; ++i) to[i * to_stride] = from[distances[i]];
        });
      }
    }
    return true;
  }

  std::optional<BadId> first_bad_id(const Frame& frame) const {
    for (Index element = 0; element < nest_.count(); ++element) {
      for (int source = 0; source < std::ssize(indices_); ++source) {
        const auto& [index, size, stride] = indices_[source];
        Index position = 0, rest = element;
        for (int axis = index.rank(); axis-- > 0; rest /= index.shape[axis]) {
          position += rest % index.shape[axis] * index.strides[axis];
        }
        const Number id = id_at(frame, index, position);
        if (!is_between(id, wrap_ ? -size : 0, size)) {
          return BadId{source, index.slot, index.offset + position, id};
        }
      }
    }
    return std::nullopt;
  }

  Operand source_, out_;
  std::vector<TakeIndex> indices_;
  bool wrap_;
  Nest nest_;
  bool same_in_each_row_ = true, same_in_each_column_ = true;
};

}  // namespace

StepPtr take(const Operand& source, const std::vector<TakeIndex>& indices, bool wrap,
             const Operand& out, int threads) {
  return std::make_unique<Take>(source, indices, wrap, out, threads);
}

}  // namespace fusion::FUSION_ISA
