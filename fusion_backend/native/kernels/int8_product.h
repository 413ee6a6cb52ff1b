// The product of bytes that the int8 layers are made of. Its sums are exact on every CPU.
//
// VNNI multiplies unsigned bytes by signed ones into 32 bits. The older instruction adds pairs of
// products in 16 bits, where 255 * 127 * 2 saturates. But the weights are chosen so that even four
// products fit there (see graph/int8.py), and then two such results are added before they are
// widened, which takes three multiplications where the usual sequence takes four.
#pragma once

#include "kernels/activation.h"
#include "kernels/matrix_kernels.h"
#include "kernels/product.h"
#include "kernels/quantize.h"

namespace fusion::FUSION_ISA {

constexpr Index kInt8TileRows = kRegisters == 32 ? 6 : 4;
constexpr Index kInt8StripColumns = (kRegisters == 32 ? 4 : 2) * kLanes;

// Whether this form multiplies with VNNI.
bool uses_vnni();

// What becomes of the sums of one panel. Each pointer is at its first column, and at row 0.
struct Int8Epilogue {
  const float *scales, *bias;
  const float* row_scales;     // a further factor for each row's sums, or null
  const std::byte* addend;     // may be `c`, if it has the same dtype
  Index addend_row;            // in bytes, as is c_row
  const float* addend_scales;  // null if the addend is of floats
  ByteCode addend_code;
  Activation activation;
  Clamp clamp;
  const float* factors;  // from values to steps; null if `c` is of floats
  ByteCode code;
  std::byte* c;
  Index c_row;
};

// A depthwise product has no sum over channels: a column reads one byte of each run. With
// `given_sums`, each row is the int32 results of a product that was taken elsewhere.
enum class Int8Kind { dense, depthwise, signed_depthwise, given_sums };

// Rows of unsigned bytes times one panel, on one thread.
struct Int8Product {
  Int8Kind kind;
  Index first_input;  // of each run, or the first of the given sums
  Index rows, columns;
  const uint8_t* const* starts;  // of each row
  // A row is `run_count` runs, at these distances from its start.
  const Index* run_offsets;
  Index run_count, run_depth;

  const int8_t* b;
  const int32_t* offsets;  // what each column's sum starts from
  const int8_t* upcoming;  // the next panel, which is fetched behind the arithmetic
  Int8Epilogue epilogue;
};

// False if a value that it quantized was not finite.
[[nodiscard]] bool multiply(const Int8Product& product, bool vnni);

}  // namespace fusion::FUSION_ISA
