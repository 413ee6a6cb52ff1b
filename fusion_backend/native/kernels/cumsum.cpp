#include "kernels/along_axis.h"
#include "kernels/kernels.h"

namespace fusion::FUSION_ISA {
namespace {

template <class T, class Total>
class Cumsum : public AlongAxis {
 public:
  Cumsum(const Operand& source, int axis, const Operand& out, int threads)
      : AlongAxis("cumsum", source, axis, out, threads) {}

  void run(const Frame& frame) const override {
    for_each_tile(frame, [&](Tile from, Tile to, Index lines, int) {
      for (Index line = 0; line < lines; ++line) {
        const T* x = static_cast<const T*>(from.data) + line * from.row_stride;
        T* y = static_cast<T*>(to.data) + line * to.row_stride;
        Total total = 0;
        for (Index i = 0; i < length_; ++i) {
          total += x[i * from.column_stride];
          y[i * to.column_stride] = static_cast<T>(total);
        }
      }
    });
  }
};

}  // namespace

// As in eager, floats are summed as doubles, and integers wrap around.
StepPtr cumsum(const Operand& source, int axis, const Operand& out, int threads) {
  if (source.dtype == DType::int64) {
    return std::make_unique<Cumsum<uint64_t, uint64_t>>(source, axis, out, threads);
  }
  source.expect("a source that is not int64", DType::float32);
  return std::make_unique<Cumsum<float, double>>(source, axis, out, threads);
}

}  // namespace fusion::FUSION_ISA
