// Steps that make indices: a range, the places where a mask holds, and repeated ones.
#include <stdexcept>

#include "kernels/index_kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

class Arange final : public Step {
 public:
  Arange(Index start, Index step, const Operand& out)
      : Step(kernel_name("arange"), 1), start_(start), step_(step), out_(writes(out)) {}

  void run(const Frame& frame) const override {
    uint64_t* out = frame.data<uint64_t>(out_);  // which wraps around, as in eager
    for (Index i = 0; i < out_.shape[0]; ++i) out[i * out_.strides[0]] = start_ + i * step_;
  }

 private:
  uint64_t start_, step_;
  Operand out_;
};

class Nonzero final : public Step {
 public:
  Nonzero(const Operand& mask, const Operand& out)
      : Step(kernel_name("nonzero"), 1), mask_(reads(mask)), out_(writes(out)) {}

  void run(const Frame& frame) const override {
    const uint8_t* mask = frame.data<uint8_t>(mask_);
    Index* out = frame.data<Index>(out_);
    Index found = 0;
    for (Index i = 0, count = mask_.count(); i < count; ++i) {
      if (!mask[i] || ++found > out_.shape[0]) continue;
      Index rest = i, *row = out + (found - 1) * out_.strides[0];
      for (int axis = mask_.rank() - 1; axis > 0; --axis) {
        row[axis * out_.strides[1]] = rest % mask_.shape[axis];
        rest /= mask_.shape[axis];
      }
      row[0] = rest;
    }
    if (found != out_.shape[0]) {
      throw std::runtime_error("a mask holds at " + std::to_string(found) + " places, not at " +
                               std::to_string(out_.shape[0]));
    }
  }

 private:
  Operand mask_, out_;
};

class RepeatIndices final : public Step {
 public:
  RepeatIndices(const Operand& repeats, const Operand& out)
      : Step(kernel_name("repeat_indices"), 1), repeats_(reads(repeats)), out_(writes(out)) {}

  void run(const Frame& frame) const override {
    Index total = 0;
    for (Index i = 0; i < repeats_.shape[0]; ++i) {
      const Index position = i * repeats_.strides[0];
      const Index count = frame.data<Index>(repeats_)[position];
      if (count < 0) throw BadId{0, repeats_.slot, repeats_.offset + position, count};
      const Index end = std::min(total + std::min(count, kMaxCount), kMaxCount);
      for (Index j = total; j < std::min(end, out_.shape[0]); ++j) {
        frame.data<Index>(out_)[j * out_.strides[0]] = i;
      }
      total = end;
    }
    if (total != out_.shape[0]) throw BadId{1, out_.slot, out_.offset, total};
  }

 private:
  Operand repeats_, out_;
};

}  // namespace

StepPtr arange(Index start, Index step, const Operand& out) {
  out.expect("the destination", DType::int64, 1);
  return std::make_unique<Arange>(start, step, out);
}

StepPtr nonzero(const Operand& mask, const Operand& out) {
  mask.expect("the mask", DType::boolean);
  out.expect("the destination", DType::int64, 2);
  require(mask.rank() > 0 && out.shape[1] == mask.rank(), "each axis of the mask needs a column");
  Index stride = 1;
  for (int axis = mask.rank() - 1; axis >= 0; stride *= mask.shape[axis--]) {
    require(mask.shape[axis] <= 1 || mask.strides[axis] == stride, "the mask must be contiguous");
  }
  return std::make_unique<Nonzero>(mask, out);
}

StepPtr repeat_indices(const Operand& repeats, const Operand& out) {
  repeats.expect("the repeats", DType::int64, 1);
  out.expect("the destination", DType::int64, 1);
  return std::make_unique<RepeatIndices>(repeats, out);
}

}  // namespace fusion::FUSION_ISA
