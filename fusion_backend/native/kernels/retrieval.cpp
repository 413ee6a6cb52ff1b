// The best k items for each query, without ever holding all the scores.
//
// Reading the table is most of the work, so the scan reads a copy in bytes. A weight there is off
// by half a step at most, so q.w <= (q.bytes + sum|q| / 2) step. Only an item whose bound beats the
// k-th best so far is scored from the table itself, and the result is exact.
#include "kernels/retrieval.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <span>

#include "core/tasks.h"
#include "kernels/ids.h"
#include "kernels/product.h"
#include "kernels/ranking.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

// No compiler finds the instruction that widens bytes in one step.
FUSION_INLINE Vec load_bytes(const int8_t* from) {
#if FUSION_LANES == 16
  const IntVec lanes = IntVec(_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_epi8(from)));
#elif FUSION_LANES == 8
  const IntVec lanes = IntVec(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  const IntVec lanes = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(lanes, Vec);
}

struct Hit {
  int32_t rank;
  float score;
  Index item;
};

// Of equal scores the lower item comes first, so that the result does not depend on the threads.
constexpr auto precedes = [](const Hit& a, const Hit& b) {
  return a.rank != b.rank ? a.rank > b.rank : a.item < b.item;
};

// One query's search through one part of the table.
struct Search {
  Hit* heap;
  Index count;
  float slack;      // by how many steps a product with bytes may fall short
  float threshold;  // which an item must beat. While any item will do, it is NaN
};

struct Candidate {
  Index row, item;
};

class LinearTopK final : public Step {
 public:
  LinearTopK(const Operand& queries, const ItemScores& scores, const Operand& values,
             const Operand& indices, int threads)
      : Step(kernel_name("linear_topk"), threads),
        queries_(reads(queries)),
        by_(scores),
        values_(writes(values)),
        indices_(writes(indices)),
        items_(scores.table.shape[0]),
        depth_(scores.table.shape[1]),
        k_(values.shape[1]),
        blocks_(row_blocks(queries.shape[0], ceil_div(queries.shape[0], kBlockRows))) {
    for (const Operand& operand : {by_.table, by_.panels, by_.steps}) reads(operand);
    for (const auto& operand : {by_.bias, by_.addend, by_.mask, by_.excluded}) reads(operand);
    // A part has at least k items, so each heap ends full.
    const Index wanted = blocks_.count() > 4 * threads ? 1 : threads;
    const Index most = std::max<Index>(items_ / (k_ + 2 * kStripColumns), 1);
    parts_ = Pieces(items_, kStripColumns, std::min(wanted, most));
    reserve_scratch(count_of({depth_, kStripColumns, sizeof(float)}),
                    count_of({queries.shape[0], parts_.count(), k_ + 1, sizeof(Hit)}));
  }

  void run(const Frame& frame) const override {
    if (by_.excluded) check_excluded(frame);
    for_each_task(threads_, blocks_.count() * parts_.count(), [&](Index task, int thread) {
      scan(frame, task / parts_.count(), task % parts_.count(),
           thread_scratch<float>(frame, thread));
    });
    const Index rows = queries_.shape[0];
    parallel_for(rows > kStripRows ? threads_ : 1, rows, [&](Index begin, Index end, int) {
      for (Index row = begin; row < end; ++row) merge_parts(frame, row);
    });
  }

 private:
  static constexpr Index kBlockRows = 64;
  // A larger query's products may overflow, and then bound nothing.
  static constexpr double kLargestNorm = 1e15;

  template <class T>
  static T* row_of(const Frame& frame, const Operand& operand, Index row) {
    return frame.data<T>(operand) + row * operand.strides[0];
  }

  Hit* heap_of(const Frame& frame, Index row, Index part) const {
    return reinterpret_cast<Hit*>(frame.scratch) + (row * parts_.count() + part) * (k_ + 1);
  }

  void check_excluded(const Frame& frame) const {
    const Operand& ids = *by_.excluded;
    for (Index row = 0; row < ids.shape[0]; ++row) {
      for (Index i = 0; i < ids.shape[1]; ++i) {
        const Index position = row * ids.strides[0] + i, id = frame.data<int64_t>(ids)[position];
        if (!is_between(id, by_.wrap ? -items_ : 0, items_)) {
          throw BadId{0, ids.slot, ids.offset + position, id};
        }
      }
    }
  }

  // Beside the half step, it covers the worst that rounding in float32 does to either sum.
  float slack_of(const float* query) const {
    double norm = 0;
    for (Index i = 0; i < depth_; ++i) norm += __builtin_fabsf(query[i]);
    return norm < kLargestNorm ? norm * (0.5 + 127 * (depth_ + 8) * 0x1p-23) : kInfinity;
  }

  void scan(const Frame& frame, Index block, Index part, float* widened) const {
    const Index first = blocks_.begin(block), rows = blocks_.size(block);
    Search searches[kBlockRows];
    for (Index i = 0; i < rows; ++i) {
      const float slack = slack_of(row_of<float>(frame, queries_, first + i));
      searches[i] = {heap_of(frame, first + i, part), 0, slack, kNaN};
    }
    // A panel's candidates wait for the next panel's product, while their rows are fetched.
    Candidate waiting[kBlockRows * kStripColumns];
    Index count = 0;
    const auto score_waiting = [&] {
      for (const auto [row, item] : std::span(waiting, std::exchange(count, 0))) {
        offer(searches[row - first], item, score(frame, row, item));
      }
    };
    alignas(kCacheLine) float products[kBlockRows][kStripColumns];
    for (Index item = parts_.begin(part); item < parts_.begin(part + 1); item += kStripColumns) {
      widen(row_of<int8_t>(frame, by_.panels, item / kStripColumns), widened);
      multiply({.rows = rows,
                .columns = kStripColumns,
                .depth = depth_,
                .a = row_of<float>(frame, queries_, first),
                .a_row = queries_.strides[0],
                .a_step = 1,
                .b = widened,
                .b_step = kStripColumns,
                .c = products[0],
                .c_row = kStripColumns});
      score_waiting();
      for (Index i = 0; i < rows; ++i) {
        screen(frame, searches[i], first + i, item, products[i], [&](Index candidate) {
          const float* weights = row_of<float>(frame, by_.table, candidate);
          for (Index j = 0; j < depth_; j += kCacheLine / 4) __builtin_prefetch(weights + j);
          waiting[count++] = {first + i, candidate};
        });
      }
    }
    score_waiting();
  }

  void widen(const int8_t* panel, float* out) const {
    constexpr Index kAhead = 4096;
    for (Index i = 0; i < depth_ * kStripColumns; i += kStripColumns) {
      __builtin_prefetch(panel + i + kAhead);
      for (Index j = i; j < i + kStripColumns; j += kLanes) store(out + j, load_bytes(panel + j));
    }
  }

  // Calls found(item) for each item of a panel that may belong among the best.
  template <class Found>
  FUSION_INLINE void screen(const Frame& frame, const Search& search, Index row, Index first,
                            const float* products, const Found& found) const {
    const float* steps = frame.data<float>(by_.steps) + first;
    for_each_vector(std::min(kStripColumns, items_ - first), [&](Index j, auto lanes) {
      Vec bound = (load(products + j) + search.slack) * lanes.load(steps + j);
      if (by_.bias) bound += lanes.load(frame.data<float>(by_.bias) + first + j);
      bound *= by_.scale;
      if (by_.addend) bound += lanes.load(row_of<float>(frame, *by_.addend, row) + first + j);
      const IntVec may_beat = ~(larger(splat(by_.fill), bound) <= search.threshold);
      if (!any_lane(may_beat)) return;
      for (Index lane = 0; lane < lanes.count; ++lane) {
        if (may_beat[lane]) found(first + j + lane);
      }
    });
  }

  bool is_filled(const Frame& frame, Index row, Index item) const {
    if (by_.mask) {
      const bool holds = row_of<uint8_t>(frame, *by_.mask, row)[item * by_.mask->strides[1]];
      if (holds == by_.masks_if) return true;
    }
    if (!by_.excluded || row >= by_.excluded->shape[0]) return false;
    const int64_t* ids = row_of<int64_t>(frame, *by_.excluded, row);
    Index matches = 0;
    for (Index i = 0, count = by_.excluded->shape[1]; i < count; ++i) {
      matches += (ids[i] == item) | (ids[i] == item - items_);
    }
    return matches > 0;
  }

  float score(const Frame& frame, Index row, Index item) const {
    if (is_filled(frame, row, item)) return by_.fill;
    const float* query = row_of<float>(frame, queries_, row);
    const float* weights = row_of<float>(frame, by_.table, item);
    float sum = sum_vectors(depth_, [=](Index i, auto lanes) {
      return lanes.load(query + i) * lanes.load(weights + i);
    });
    if (by_.bias) sum += frame.data<float>(by_.bias)[item];
    sum *= by_.scale;
    return by_.addend ? sum + row_of<float>(frame, *by_.addend, row)[item] : sum;
  }

  void offer(Search& search, Index item, float score) const {
    const Hit hit{static_cast<int32_t>(rank_of(score)), score, item};
    if (search.count < k_) {
      search.heap[search.count++] = hit;
      if (search.count < k_) return;
      std::make_heap(search.heap, search.heap + k_, precedes);
    } else if (precedes(hit, search.heap[0])) {
      replace_worst(search.heap, k_, hit, precedes);
    }
    search.threshold = search.heap[0].score;
  }

  void merge_parts(const Frame& frame, Index row) const {
    Hit *const hits = heap_of(frame, row, 0), *end = hits + k_;
    for (Index part = 1; part < parts_.count(); ++part) {
      end = std::copy_n(heap_of(frame, row, part), k_, end);
    }
    std::partial_sort(hits, hits + k_, end, precedes);
    for (Index i = 0; i < k_; ++i) {
      row_of<float>(frame, values_, row)[i * values_.strides[1]] = hits[i].score;
      row_of<int64_t>(frame, indices_, row)[i * indices_.strides[1]] = hits[i].item;
    }
  }

  Operand queries_;
  ItemScores by_;
  Operand values_, indices_;
  Index items_, depth_, k_;
  Pieces blocks_, parts_;
};

void expect_rows(const char* role, const Operand& operand, DType dtype, const Dims& shape) {
  operand.expect(role, dtype);
  operand.expect_shape(role, shape);
  require(operand.is_dense(operand.rank() - 1), std::string(role) + " must have dense rows");
}

}  // namespace

StepPtr linear_topk(const Operand& queries, const ItemScores& scores, const Operand& values,
                    const Operand& indices, int threads) {
  scores.table.expect_rank("the table", 2);
  values.expect("the values", DType::float32, 2);
  indices.expect("the indices", DType::int64);
  indices.expect_shape("the indices", values.shape);
  const Index rows = values.shape[0], items = scores.table.shape[0];
  const Index depth = scores.table.shape[1], panels = ceil_div(items, kStripColumns);
  require(0 < values.shape[1] && values.shape[1] <= items, "k must be from 1 to the items' count");
  require(scores.scale > 0, "the scale must be positive");
  require(scores.fill == scores.fill, "the fill must be a number");
  expect_rows("the queries", queries, DType::float32, {rows, depth});
  expect_rows("the table", scores.table, DType::float32, {items, depth});
  expect_rows("the panels", scores.panels, DType::int8, {panels, depth * kStripColumns});
  expect_rows("the steps", scores.steps, DType::float32, {items});
  if (scores.bias) expect_rows("the bias", *scores.bias, DType::float32, {items});
  if (scores.addend) expect_rows("the addend", *scores.addend, DType::float32, {rows, items});
  if (scores.mask) {
    scores.mask->expect("the mask", DType::boolean);
    scores.mask->expect_shape("the mask", {rows, items});
  }
  if (const auto& ids = scores.excluded) {
    ids->expect_rank("the excluded ids", 2);
    expect_rows("the excluded ids", *ids, DType::int64, ids->shape);
  }
  return std::make_unique<LinearTopK>(queries, scores, values, indices, threads);
}

}  // namespace fusion::FUSION_ISA
