#include "kernels/quantize.h"

namespace fusion::FUSION_ISA {

bool quantize_row(const float* from, const float* factors, ByteCode code, uint8_t* to,
                  Index count) {
  FiniteCheck check;
  for_each_quad(count, [&](Index i, auto lanes) {
    Quad x;
    FUSION_EACH_OF_QUAD(v) x[v] = lanes.load(from + i, v);
    if (factors) {
      FUSION_EACH_OF_QUAD(v) x[v] *= lanes.load(factors + i, v);
    }
    check.see(x);
    lanes.store(to + i, code.encode(x));
  });
  return check.passed();
}

void dequantize_row(const uint8_t* from, ByteCode code, float* to, Index count) {
  for_each_quad(count, [&](Index i, auto lanes) {
    ByteVec spare;
    const uint8_t* bytes = lanes.whole(from + i, spare);
    FUSION_EACH_OF_QUAD(v) lanes.store(to + i, v, code.decode(bytes + v * kLanes));
  });
}

}  // namespace fusion::FUSION_ISA
