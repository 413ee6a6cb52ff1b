// Runs a formula on a tile: the body of the elementwise step, and the epilogue of other kernels.
#pragma once

#include "core/nest.h"
#include "kernels/operations.h"
#include "kernels/quantize.h"

namespace fusion::FUSION_ISA {

// It works through blocks that stay in the first-level cache, one instruction after the other.
class Evaluator {
 public:
  explicit Evaluator(const Formula& formula);

  // What one thread needs, aligned to a cache line.
  Index scratch_bytes() const;

  // `inputs` has a tile for each of the formula's, of any strides. `out` may be one of them.
  // False if a value that it quantized was not finite.
  bool run(const Tile* inputs, Tile out, Index rows, Index columns, std::byte* scratch) const;

 private:
  struct Value {
    Index element_size;
    Index place;  // of its block in the scratch
  };
  struct Constant {
    int value;
    uint64_t bits;
  };
  struct Call {
    Op op;
    Operation operation;  // null for quantize and dequantize, which have `code` instead
    int result;
    int arguments[3];
    float immediates[3];
    ByteCode code;

    bool run(void* const* data, Index count) const;
  };

  void drop_unread_calls(int value_count);
  void place_values(const Formula& formula);

  int input_count_;
  std::vector<Value> values_;
  std::vector<Constant> constants_;
  std::vector<Call> calls_;
  Index blocks_bytes_ = 0;
};

}  // namespace fusion::FUSION_ISA
