// Sorting each line along an axis, or finding its first few.
#include "core/parallel.h"
#include "kernels/kernels.h"
#include "kernels/ranking.h"

namespace fusion::FUSION_ISA {
namespace {

// A rank, of which the lowest comes first, and an index.
using Entry = std::pair<int64_t, Index>;

// The base of the steps that write some elements of each line, and their indices.
template <class T>
class Ordering : public Step {
 public:
  Ordering(const char* name, const Operand& source, int axis, bool descending,
           const Operand& values, const Operand& indices, int threads)
      : Step(kernel_name(name), threads),
        length_(source.shape[axis]),
        step_(source.strides[axis]),
        count_(values.shape[axis]),
        descending_(descending),
        source_(reads(source)),
        values_(writes(values)),
        indices_(writes(indices)),
        axis_(axis) {
    Dims starts = source.shape;
    starts[axis] = std::min<Index>(count_, 1);
    lines_ = Nest(starts, {source.strides, values.strides, indices.strides});
  }

  void run(const Frame& frame) const final {
    parallel_for(threads_, lines_.count(), [&](Index begin, Index end, int thread) {
      for (Index line = begin; line < end; ++line) {
        write_line(frame, lines_.first_patch(line, line + 1), thread_scratch<Entry>(frame, thread));
      }
    });
  }

 protected:
  // Leaves in `entries` the `count_` that are to be written.
  virtual void choose(const T* line, Entry* entries) const = 0;

  Entry entry_at(const T* line, Index i) const {
    const int64_t rank = rank_of(line[i * step_]);
    return {descending_ ? ~rank : rank, i};
  }

  void read_entries(const T* line, Index count, Entry* entries) const {
    for (Index i = 0; i < count; ++i) entries[i] = entry_at(line, i);
  }

  const Index length_, step_, count_;
  const bool descending_;

 private:
  void write_line(const Frame& frame, const Patch& line, Entry* entries) const {
    const T* source = frame.data<T>(source_) + lines_.offset(0, line);
    T* values = frame.data<T>(values_) + lines_.offset(1, line);
    int64_t* indices = frame.data<int64_t>(indices_) + lines_.offset(2, line);
    choose(source, entries);
    for (Index i = 0; i < count_; ++i) {
      values[i * values_.strides[axis_]] = source[entries[i].second * step_];
      indices[i * indices_.strides[axis_]] = entries[i].second;
    }
  }

  Operand source_, values_, indices_;
  int axis_;
  Nest lines_;
};

template <class T>
class Sort final : public Ordering<T> {
 public:
  template <class... Arguments>
  explicit Sort(const Arguments&... arguments) : Ordering<T>("sort", arguments...) {
    this->reserve_scratch(count_of({this->length_, sizeof(Entry)}));
  }

 private:
  void choose(const T* line, Entry* entries) const override {
    this->read_entries(line, this->length_, entries);
    std::sort(entries, entries + this->length_);
  }
};

// Torch promises no order among equal values. This takes a heap where torch does, and else a
// partition, so that with the same C++ library they come out alike all the same.
template <class T>
class TopK final : public Ordering<T> {
  using Ordering<T>::length_, Ordering<T>::step_, Ordering<T>::count_, Ordering<T>::descending_;

 public:
  template <class... Arguments>
  explicit TopK(bool sorted, const Arguments&... arguments)
      : Ordering<T>("topk", arguments...), sorted_(sorted), by_heap_(count_ <= length_ / 64) {
    this->reserve_scratch(count_of({by_heap_ ? count_ + 1 : length_, sizeof(Entry)}));
  }

 private:
  static constexpr auto precedes = [](const Entry& a, const Entry& b) { return a.first < b.first; };

  void choose(const T* line, Entry* entries) const override {
    this->read_entries(line, by_heap_ ? count_ : length_, entries);
    if (!by_heap_) {
      std::nth_element(entries, entries + count_ - 1, entries + length_, precedes);
      if (sorted_) std::sort(entries, entries + count_ - 1, precedes);
      return;
    }
    std::make_heap(entries, entries + count_, precedes);
    for (Index i = count_; i < length_;) {
      i = skip_worse(line, i, line[entries[0].second * step_]);
      for (const Index end = std::min(i + kLanes, length_); i < end; ++i) {
        const Entry entry = this->entry_at(line, i);
        if (precedes(entry, entries[0])) replace_worst(entries, count_, entry, precedes);
      }
    }
    std::sort_heap(entries, entries + count_, precedes);
  }

  // The start of the first vector from `i` on that may hold something better than `worst`.
  Index skip_worse(const T* line, Index i, [[maybe_unused]] T worst) const {
    if constexpr (std::is_same_v<T, float>) {
      const float sign = descending_ ? 1 : -1;
      while (step_ == 1 && i + kLanes <= length_) {
        if (any_lane(~(load(line + i) * sign <= worst * sign))) break;
        i += kLanes;
      }
    }
    return i;
  }

  bool sorted_, by_heap_;
};

void check_results(const Operand& source, const Dims& shape, const Operand& values,
                   const Operand& indices) {
  if (source.dtype != DType::int64) source.expect("a source that is not int64", DType::float32);
  values.expect("the values", source.dtype);
  values.expect_shape("the values", shape);
  indices.expect("the indices", DType::int64);
  indices.expect_shape("the indices", shape);
}

}  // namespace

StepPtr sort(const Operand& source, int axis, bool descending, const Operand& values,
             const Operand& indices, int threads) {
  source.expect_axis(axis);
  check_results(source, source.shape, values, indices);
  if (source.dtype == DType::int64) {
    return std::make_unique<Sort<int64_t>>(source, axis, descending, values, indices, threads);
  }
  return std::make_unique<Sort<float>>(source, axis, descending, values, indices, threads);
}

StepPtr topk(const Operand& source, int axis, bool largest, bool sorted, const Operand& values,
             const Operand& indices, int threads) {
  source.expect_axis(axis);
  values.expect_rank("the values", source.rank());
  require(values.shape[axis] <= source.shape[axis], "k is larger than the axis");
  Dims shape = source.shape;
  shape[axis] = values.shape[axis];
  check_results(source, shape, values, indices);
  if (source.dtype == DType::int64) {
    return std::make_unique<TopK<int64_t>>(sorted, source, axis, largest, values, indices, threads);
  }
  return std::make_unique<TopK<float>>(sorted, source, axis, largest, values, indices, threads);
}

}  // namespace fusion::FUSION_ISA
