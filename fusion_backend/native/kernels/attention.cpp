// softmax(scale * q k' + masks) v, for a strip of queries and a block of keys at a time.
//
// All is computed transposed, with a query in each lane. The keys and the values are then read
// where they lie, whatever their strides, and the softmax needs no sum across lanes. From block to
// block it keeps a running maximum, so that memory does not grow with the number of keys.
#include "core/tasks.h"
#include "kernels/strips.h"
#include "kernels/summation.h"
#include "kernels/vector_math.h"

namespace fusion::FUSION_ISA {
namespace {

// The scores of a block stay in the first-level cache.
constexpr Index kBlockKeys = 6144 / kStripColumns;

// The scores of some keys, a row for each, against some queries.
struct Scores {
  float* data;
  Index first_query, queries, first_key, keys;

  Index width() const { return round_up(queries, kLanes); }
  float* row(Index key) const { return data + key * kStripColumns; }
};

// Whether a mask says the same to every query, as one that was made from padding does.
template <class T>
bool is_uniform(const T* mask, Index query_stride, Index key_stride, const Scores& scores) {
  if (query_stride == 0) return true;
  for (Index query = 1; query < scores.queries; ++query) {
    if (key_stride != 1 ||
        std::memcmp(mask, mask + query * query_stride, scores.keys * sizeof(T))) {
      return false;
    }
  }
  return true;
}

FUSION_INLINE float as_addend(float value) { return value; }
FUSION_INLINE float as_addend(uint8_t attends) { return attends ? 0 : -kInfinity; }

// A `fill` takes the place of a hidden score, even of one that is NaN.
template <class T>
void apply_mask(const T* mask, Index query_stride, Index key_stride, std::optional<float> fill,
                const Scores& scores, float* scratch) {
  const auto apply = [&](const auto& addend_at) {
    for (Index key = 0; key < scores.keys; ++key) {
      for (Index j = 0; j < scores.width(); j += kLanes) {
        const Vec addend = addend_at(key, j), sum = load(scores.row(key) + j) + addend;
        store(scores.row(key) + j, fill ? (addend == 0 ? sum : splat(*fill)) : sum);
      }
    }
  };
  if (is_uniform(mask, query_stride, key_stride, scores)) {
    return apply([&](Index key, Index) { return splat(as_addend(mask[key * key_stride])); });
  }
  if constexpr (std::is_same_v<T, float>) {
    pack_strip(mask, key_stride, query_stride, scores.keys, scores.queries, scratch);
  } else {
    float* by_query = scratch + kBlockKeys * kStripColumns;
    for (Index query = 0; query < scores.queries; ++query) {
      for (Index key = 0; key < scores.keys; ++key) {
        by_query[query * kBlockKeys + key] =
            as_addend(mask[query * query_stride + key * key_stride]);
      }
    }
    pack_strip(by_query, 1, kBlockKeys, scores.keys, scores.queries, scratch);
  }
  apply([&](Index key, Index j) { return load(scratch + key * kStripColumns + j); });
}

void hide_later_keys(const Scores& scores) {
  for (Index key = 0; key < scores.keys; ++key) {
    const Index earlier = std::min(scores.first_key + key - scores.first_query, scores.queries);
    if (earlier > 0) std::fill_n(scores.row(key), earlier, -kInfinity);
  }
}

// The softmax of the keys so far, for each query of a strip.
class RunningSoftmax {
 public:
  RunningSoftmax() {
    std::fill_n(peaks_, kStripColumns, -kInfinity);
    std::fill_n(totals_, kStripColumns, 0);
  }

  // Turns scores into weights, and brings the `rows` of earlier `sums` to the same scale.
  void absorb(const Scores& scores, float* sums, Index rows) {
    for (Index j = 0; j < scores.width(); j += kLanes) {
      Vec peak = load(peaks_ + j);
      for (Index key = 0; key < scores.keys; ++key) peak = larger(load(scores.row(key) + j), peak);
      const Vec shift = peak == -kInfinity ? Vec{} : peak;
      const Vec decay = exp_nonpositive(load(peaks_ + j) - shift);
      Vec total{};
      for (Index first = 0; first < scores.keys; first += kLeaf) {
        Vec part{};
        for (Index key = first; key < std::min(first + kLeaf, scores.keys); ++key) {
          const Vec weight = exp_nonpositive(load(scores.row(key) + j) - shift);
          store(scores.row(key) + j, weight);
          part += weight;
        }
        total += part;
      }
      store(peaks_ + j, peak);
      store(totals_ + j, load(totals_ + j) * decay + total);
      scale_column(sums + j, rows, decay);
    }
  }

  // `if_masked` is the weight that a query gives each key if it may see none.
  void normalize(float* sums, Index rows, Index queries, float if_masked) const {
    for (Index j = 0; j < queries; j += kLanes) {
      const Vec total = load(totals_ + j);
      scale_column(sums + j, rows, total == 0 ? splat(if_masked) : 1 / total);
    }
  }

 private:
  static void scale_column(float* column, Index rows, Vec factor) {
    for (Index i = 0; i < rows; ++i, column += kStripColumns) store(column, load(column) * factor);
  }

  float peaks_[kStripColumns], totals_[kStripColumns];
};

class Attention final : public Step {
 public:
  Attention(const Operand& query, const Operand& key, const Operand& value,
            const std::vector<Operand>& masks, float scale, bool causal, std::optional<float> fill,
            bool masked_rows_zero, const Operand& out, int threads)
      : Step(kernel_name("attention"), threads),
        query_(reads(query)),
        key_(reads(key)),
        value_(reads(value)),
        out_(writes(out)),
        scale_(scale),
        fill_(fill),
        causal_(causal),
        masked_rows_zero_(masked_rows_zero),
        strips_(column_strips(query.shape[2])) {
    for (const Operand& mask : masks) masks_.push_back(reads(mask));
    const Index rows = query.shape[3] + value.shape[3] + 3 * kBlockKeys;
    reserve_scratch(count_of({rows, kStripColumns, sizeof(float)}));
  }

  void run(const Frame& frame) const override {
    if (out_.count() == 0) return;
    const Index heads = out_.shape[1], strips = strips_.count();
    for_each_task(threads_, out_.shape[0] * heads * strips, [&](Index task, int thread) {
      const Index head = task / strips;
      attend({frame, head / heads, head % heads}, task % strips,
             thread_scratch<float>(frame, thread));
    });
  }

 private:
  struct Head {
    const Frame& frame;
    Index batch, index;

    template <class T = float>
    T* row(const Operand& operand, Index position) const {
      const Dims& strides = operand.strides;
      return frame.data<T>(operand) + batch * strides[0] + index * strides[1] +
             position * strides[2];
    }
  };

  void attend(const Head& head, Index strip, float* scratch) const {
    const Index depth = query_.shape[3], features = value_.shape[3];
    float* queries = scratch;
    float* sums = queries + depth * kStripColumns;
    Scores scores{sums + features * kStripColumns, strips_.begin(strip), strips_.size(strip), 0, 0};
    pack_strip(head.row(query_, scores.first_query), query_.strides[3], query_.strides[2], depth,
               scores.queries, queries);
    std::fill_n(sums, features * kStripColumns, 0);

    const Index all_keys = key_.shape[2];
    const Index end = causal_ ? std::min(all_keys, scores.first_query + scores.queries) : all_keys;
    RunningSoftmax softmax;
    for (; scores.first_key < end; scores.first_key += kBlockKeys) {
      scores.keys = std::min(kBlockKeys, end - scores.first_key);
      multiply({
          .rows = scores.keys,
          .columns = scores.width(),
          .depth = depth,
          .a = head.row(key_, scores.first_key),
          .a_row = key_.strides[2],
          .a_step = key_.strides[3],
          .b = queries,
          .b_step = kStripColumns,
          .c = scores.data,
          .c_row = kStripColumns,
          .scale = scale_,
      });
      mask(head, scores);
      softmax.absorb(scores, sums, scores.first_key > 0 ? features : 0);
      multiply({
          .rows = features,
          .columns = scores.width(),
          .depth = scores.keys,
          .a = head.row(value_, scores.first_key),
          .a_row = value_.strides[3],
          .a_step = value_.strides[2],
          .b = scores.data,
          .b_step = kStripColumns,
          .c = sums,
          .c_row = kStripColumns,
          .addend = sums,
          .addend_row = kStripColumns,
      });
    }
    softmax.normalize(sums, features, scores.queries, masked_rows_zero_ || end == 0 ? 0 : kNaN);
    unpack_strip(sums, features, scores.queries, head.row(out_, scores.first_query),
                 out_.strides[3], out_.strides[2]);
  }

  void mask(const Head& head, const Scores& scores) const {
    for (const Operand& mask : masks_) {
      const auto apply = [&]<class T>(T, std::optional<float> fill) {
        const T* first = head.row<T>(mask, scores.first_query) + scores.first_key * mask.strides[3];
        apply_mask(first, mask.strides[2], mask.strides[3], fill, scores, scores.row(kBlockKeys));
      };
      if (mask.dtype == DType::boolean) {
        apply(uint8_t{}, fill_);
      } else {
        apply(float{}, std::nullopt);
      }
    }
    if (causal_) hide_later_keys(scores);
  }

  Operand query_, key_, value_, out_;
  std::vector<Operand> masks_;
  float scale_;
  std::optional<float> fill_;
  bool causal_, masked_rows_zero_;
  Pieces strips_;
};

}  // namespace

StepPtr attention(const Operand& query, const Operand& key, const Operand& value,
                  const std::vector<Operand>& masks, float scale, bool causal,
                  std::optional<float> fill, bool masked_rows_zero, const Operand& out,
                  int threads) {
  query.expect("the query", DType::float32, 4);
  key.expect("the key", DType::float32, 4);
  value.expect("the value", DType::float32, 4);
  out.expect("the destination", DType::float32, 4);
  const Index batch = query.shape[0], heads = query.shape[1], queries = query.shape[2];
  const Index keys = key.shape[2], features = value.shape[3];
  key.expect_shape("the key", {batch, heads, keys, query.shape[3]});
  value.expect_shape("the value", {batch, heads, keys, features});
  out.expect_shape("the destination", {batch, heads, queries, features});
  for (const Operand& mask : masks) {
    if (mask.dtype != DType::boolean) mask.expect("a mask", DType::float32);
    mask.expect_shape("a mask", {batch, heads, queries, keys});
  }
  return std::make_unique<Attention>(query, key, value, masks, scale, causal, fill,
                                     masked_rows_zero, out, threads);
}

}  // namespace fusion::FUSION_ISA
