#include "core/nest.h"

namespace fusion {

Nest::Nest(const Dims& shape, const std::vector<Dims>& strides) : count_(count_of(shape)) {
  std::vector<size_t> order;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] > 1) order.push_back(axis);
  }
  // An axis that the first operand broadcasts says nothing of its layout, so it goes outside.
  const auto step = [&](size_t axis) { return strides[0][axis] ? strides[0][axis] : kMaxCount; };
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return step(a) < step(b); });
  for (size_t axis : order) {
    Axis next{shape[axis], {}};
    bool continues = !axes_.empty();
    for (size_t operand = 0; operand < strides.size(); ++operand) {
      next.strides.push_back(strides[operand][axis]);
      continues =
          continues && next.strides.back() == axes_.back().strides[operand] * axes_.back().size;
    }
    if (continues) {
      axes_.back().size *= next.size;
    } else {
      axes_.push_back(std::move(next));
    }
  }
  if (axes_.empty()) axes_.push_back({1, Dims(strides.size(), 1)});
  if (axes_.size() == 1) axes_.push_back({1, Dims(strides.size(), 0)});
}

void Nest::take_rows_from(int operand) {
  const auto dense = std::find_if(axes_.begin(), axes_.end(),
                                  [&](const Axis& axis) { return axis.strides[operand] == 1; });
  if (dense != axes_.begin() && dense != axes_.end()) {
    std::rotate(axes_.begin() + 1, dense, dense + 1);
  }
}

void Nest::enlarge_planes() {
  constexpr Index kSmallPlane = 64;
  if (rows() * columns() >= kSmallPlane) return;
  const auto longest = std::max_element(
      axes_.begin() + 1, axes_.end(), [](const Axis& a, const Axis& b) { return a.size < b.size; });
  std::rotate(axes_.begin() + 1, longest, longest + 1);
}

}  // namespace fusion
