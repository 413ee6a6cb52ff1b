// Where each value belongs in a sorted line.
#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

template <class T>
class SearchSorted final : public Step {
 public:
  SearchSorted(const Operand& lines, const Operand& values, bool right, const Operand& out,
               int threads)
      : Step(kernel_name("searchsorted"), threads),
        lines_(reads(lines)),
        values_(reads(values)),
        out_(writes(out)),
        right_(right),
        nest_(out.shape,
              {out.strides, values.strides, Dims(lines.strides.begin(), lines.strides.end() - 1)}) {
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, nest_.count(), [&](Index begin, Index end, int) {
      nest_.for_each_patch(begin, end, [&](Patch patch) {
        for (Index rows = patch.rows; rows > 0; --rows, ++patch.row) search_row(frame, patch);
      });
    });
  }

 private:
  enum { kOut, kValues, kLines };

  void search_row(const Frame& frame, const Patch& row) const {
    int64_t* out = frame.data<int64_t>(out_) + nest_.offset(kOut, row);
    const T* values = frame.data<T>(values_) + nest_.offset(kValues, row);
    const T* lines = frame.data<T>(lines_) + nest_.offset(kLines, row);
    for (Index i = 0; i < row.columns; ++i) {
      out[i * nest_.column_stride(kOut)] = place_of(values[i * nest_.column_stride(kValues)],
                                                    lines + i * nest_.column_stride(kLines));
    }
  }

  // A NaN on either side sends the search to the right, as in eager.
  Index place_of(T value, const T* line) const {
    const Index step = lines_.strides.back();
    Index low = 0, high = lines_.shape.back();
    while (low < high) {
      const Index middle = (low + high) >> 1;
      const T bound = line[middle * step];
      // A mask, since a branch would be guessed wrong half the time.
      const Index goes_left = -Index{(bound > value) | (!right_ & (bound == value))};
      high = (middle & goes_left) | (high & ~goes_left);
      low = (low & goes_left) | ((middle + 1) & ~goes_left);
    }
    return low;
  }

  Operand lines_, values_, out_;
  bool right_;
  Nest nest_;
};

}  // namespace

StepPtr searchsorted(const Operand& lines, const Operand& values, bool right, const Operand& out,
                     int threads) {
  lines.expect("the lines", values.dtype, values.rank() + 1);
  values.expect_shape("the values", Dims(lines.shape.begin(), lines.shape.end() - 1));
  out.expect("out", DType::int64);
  out.expect_shape("out", values.shape);
  const auto make = [&]<class T>(T) -> StepPtr {
    return std::make_unique<SearchSorted<T>>(lines, values, right, out, threads);
  };
  if (values.dtype == DType::int64) return make(int64_t{});
  if (values.dtype == DType::float64) return make(double{});
  values.expect("values that are neither int64 nor float64", DType::float32);
  return make(float{});
}

}  // namespace fusion::FUSION_ISA
