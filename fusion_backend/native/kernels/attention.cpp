// softmax(scale * q k' + masks) v, for a strip of queries and a block of keys at a time.
//
// All is computed transposed, with a query in each lane. The keys and the values can then be read
// where they lie, whatever their strides, and the softmax needs no sum across lanes. From block to
// block it keeps a running maximum, so that memory does not grow with the number of keys. A few
// queries would leave most lanes empty, so against many keys they go one by one.
//
// Keys that the masks hide from a whole strip are skipped. Where that might change the result, as
// for a query that sees no key at all, the strip is computed again with every key.
#include <cmath>
#include <numeric>
#include <span>

#include "core/tasks.h"
#include "kernels/attention_masks.h"
#include "kernels/summation.h"
#include "kernels/vector_math.h"

namespace fusion::FUSION_ISA {
namespace {

// So many strips take turns at a block of keys, while it is in the cache.
constexpr Index kMaxStrips = 6;
// From so many keys on, a block is first copied: rows that lie far apart evict each other.
constexpr Index kWorthCopying = 384;
// The limits of going one by one, and the most queries that then share a pass over the keys.
constexpr Index kFewQueries = kLanes / 4, kManyKeys = 128, kMaxRows = 8;

// The softmax of the keys so far, for each query of a strip. Behind its sums lies room for as many
// again, into which they are moved now and then, since a long sum rounds ever more coarsely.
class RunningSoftmax {
 public:
  void reset() {
    std::fill_n(peaks_, kStripColumns, -kInfinity);
    std::fill_n(totals_, 2 * kStripColumns, 0);
    blocks_ = 0;
  }

  // Turns scores into weights, and brings the `rows` of earlier `sums` to the same scale.
  void absorb(const Scores& scores, float* sums, Index rows) {
    const Index keys = scores.keys.size(), count = rows * kStripColumns;
    if (++blocks_ == kBlocksInRun) std::fill_n(sums + count, count, 0);
    if (blocks_ % kBlocksInRun == 0) {
      move(sums, sums + count, count);
      move(totals_, totals_ + kStripColumns, kStripColumns);
    }
    for (Index j = 0; j < scores.width(); j += kLanes) {
      Vec peak = load(peaks_ + j), other = peak;  // two, so that neither waits for the last
      for (Index key = 0; 2 * key < keys; ++key) {
        peak = larger(load(scores.row(key) + j), peak);
        other = larger(load(scores.row(keys - 1 - key) + j), other);
      }
      peak = larger(other, peak);
      const Vec shift = peak == -kInfinity ? Vec{} : peak;
      const Vec decay = exp_nonpositive(load(peaks_ + j) - shift);
      Vec total{};
      for (Index first = 0; first < keys; first += kLeaf) {
        Vec part{};
        for (Index key = first; key < std::min(first + kLeaf, keys); ++key) {
          const Vec weight = exp_nonpositive(load(scores.row(key) + j) - shift);
          store(scores.row(key) + j, weight);
          part += weight;
        }
        total += part;
      }
      store(peaks_ + j, peak);
      const Index copies = blocks_ < kBlocksInRun ? 1 : 2;
      scale_column(totals_ + j, copies, decay);
      store(totals_ + j, load(totals_ + j) + total);
      scale_column(sums + j, copies * rows, decay);
    }
  }

  float lowest_peak(Index queries) const { return *std::min_element(peaks_, peaks_ + queries); }

  // `if_masked` is the weight that a query gives each key if it may see none.
  void normalize(float* sums, Index rows, Index queries, float if_masked) {
    if (blocks_ >= kBlocksInRun) {
      move(sums + rows * kStripColumns, sums, rows * kStripColumns);
      move(totals_ + kStripColumns, totals_, kStripColumns);
    }
    for (Index j = 0; j < queries; j += kLanes) {
      const Vec total = load(totals_ + j);
      scale_column(sums + j, rows, total == 0 ? splat(if_masked) : 1 / total);
    }
  }

 private:
  static constexpr Index kBlocksInRun = 32;

  static void move(float* from, float* to, Index count) {
    for (Index i = 0; i < count; ++i) to[i] += std::exchange(from[i], 0.f);
  }

  static void scale_column(float* column, Index rows, Vec factor) {
    for (Index i = 0; i < rows; ++i, column += kStripColumns) store(column, load(column) * factor);
  }

  float peaks_[kStripColumns], totals_[2 * kStripColumns];
  Index blocks_;
};

struct Strip {
  Range queries;
  Range keys;     // those that are left to do
  Index visited;  // how many were not skipped
  float *packed_queries, *sums;
  RunningSoftmax softmax;
};

// One text of a packed batch.
struct Span {
  Index row, position, count;
};

// One head of one text.
struct Head {
  Matrix<float> query, key, value, out;
  Index queries, keys;
  Masks masks;
};

enum class Verdict : uint8_t { unknown, ordinary, extreme };

class Attention final : public Step {
 public:
  Attention(const Operand& query, const Operand& key, const Operand& value,
            const std::vector<Operand>& masks, const Scoring& scoring, const OptionalOperand& band,
            const OptionalOperand& spans, const Operand& out, int threads)
      : Step(kernel_name("attention"), threads),
        query_(reads(query)),
        key_(reads(key)),
        value_(reads(value)),
        out_(writes(out)),
        band_(reads(band)),
        spans_(reads(spans)),
        scoring_(scoring),
        batch_(spans ? spans->shape[0] : query.shape[0]),
        heads_(query.shape[1]),
        depth_(query.shape[3]),
        features_(value.shape[3]) {
    for (Operand mask : masks) {
      reads(mask);
      for (int axis = 0; axis < 4; ++axis) mask.strides[axis] *= mask.shape[axis] > 1;
      const bool is_boolean = mask.dtype == DType::boolean;
      const float fill = scoring.fill.value_or(-kInfinity);
      if (is_boolean && is_visible(fill)) scoring_.skips = false;
      hides_by_infinity_ &= is_boolean && fill == -kInfinity;
      masks_.push_back(mask);
    }
    goes_by_rows_ = !spans && query.shape[2] <= kFewQueries && key.shape[2] >= kManyKeys &&
                    query.is_dense(3) && key.is_dense(3) && value.is_dense(3) &&
                    features_ % kLanes == 0;
    const Index widths = depth_ + features_;
    const Index floats =
        goes_by_rows_ ? count_of({kMaxRows, key.shape[2] + features_})
                      : count_of({widths + features_, kMaxStrips * kStripColumns + kBlockKeys}) +
                            3 * kBlockKeys * kStripColumns;
    const Index band_floats = band ? band->shape[0] + kLanes : 0;
    verdicts_at_ = count_of({band_floats, sizeof(float)});
    reserve_scratch(count_of({floats, sizeof(float)}), verdicts_at_ + count_of({batch_, heads_}));
  }

  void run(const Frame& frame) const override {
    const Index longest = spans_ ? check_spans(frame) : query_.shape[2];
    if (out_.count() == 0) return;
    const Band band = read_band(frame);
    if (goes_by_rows_) return run_by_rows(frame, band);

    auto* verdicts = reinterpret_cast<Verdict*>(frame.scratch + verdicts_at_);
    std::fill_n(verdicts, batch_ * heads_, Verdict::unknown);
    const Index strips = column_strips(longest).count();
    const Index each =
        longest < kWorthCopying
            ? 1
            : std::clamp<Index>(batch_ * heads_ * strips / (4 * threads_), 1, kMaxStrips);
    const Index tasks = ceil_div(strips, each);
    for_each_task(threads_, batch_ * heads_ * tasks, [&](Index task, int thread) {
      const Index head = task / tasks, first = task % tasks * each;
      const Head now = head_at(frame, band, head / heads_, head % heads_);
      if (longest < kWorthCopying) prefetch_next(now, task % tasks, tasks);
      attend(now, {first, first + each}, verdicts[head], thread_scratch<float>(frame, thread));
    });
  }

 private:
  Span span_at(const Frame& frame, Index text) const {
    const Index* first = frame.data<Index>(*spans_) + text * spans_->strides[0];
    return {first[0], first[spans_->strides[1]], first[2 * spans_->strides[1]]};
  }

  // Returns the length of the longest, and clears the rows of the result that none covers.
  Index check_spans(const Frame& frame) const {
    Index positions = band_ ? (band_->shape[0] + 1) / 2 : kMaxCount;
    for (const Operand& mask : masks_) {
      for (const int axis : {2, 3}) {
        if (mask.shape[axis] != 1) positions = std::min(positions, mask.shape[axis]);
      }
    }
    const Index rows = out_.shape[2];
    Index covered = 0, longest = 0;
    for (Index text = 0; text < batch_; ++text) {
      const auto [row, position, count] = span_at(frame, text);
      require(count >= 0 && row >= covered && row <= rows - count,
              "the spans must lie in order within the packed tokens");
      require(position >= 0 && position <= positions - count, "a span lies outside the mask");
      clear(frame, {covered, row});
      covered = row + count;
      longest = std::max(longest, count);
    }
    clear(frame, {covered, rows});
    return longest;
  }

  void clear(const Frame& frame, Range rows) const {
    float zero = 0;
    for (Index head = 0; head < heads_ && !rows.empty(); ++head) {
      const Matrix<float> out = matrix(frame, out_, 0, head, rows.begin);
      copy_tile({&zero, 0, 0}, {out.data, out.row_stride, out.column_stride}, rows.size(),
                features_, sizeof(float));
    }
  }

  Band read_band(const Frame& frame) const {
    if (!band_) return {};
    const Index count = band_->shape[0], main = spans_ ? count / 2 : key_.shape[2] - 1;
    float* addends = reinterpret_cast<float*>(frame.scratch);
    Range visible{};
    for (Index i = 0; i < count; ++i) {
      const Index at = i * band_->strides[0];
      addends[i] = band_->dtype == DType::boolean ? as_addend(frame.data<uint8_t>(*band_)[at])
                                                  : frame.data<float>(*band_)[at];
      if (is_visible(addends[i])) visible = visible | Range{i - main, i - main + 1};
    }
    std::fill_n(addends + count, kLanes, 0);
    return {addends + main, visible};
  }

  // Several heads of the query may share one of the key or of the value.
  Matrix<float> matrix(const Frame& frame, const Operand& operand, Index batch, Index head,
                       Index row) const {
    const Dims& strides = operand.strides;
    if (operand.shape[1] != heads_) head /= heads_ / operand.shape[1];
    const Index offset = batch * strides[0] + head * strides[1] + row * strides[2];
    return {frame.data<float>(operand) + offset, strides[2], strides[3]};
  }

  Head head_at(const Frame& frame, const Band& band, Index text, Index index) const {
    const Span span = spans_ ? span_at(frame, text) : Span{0, 0, query_.shape[2]};
    const auto of = [&](const Operand& operand) {
      return matrix(frame, operand, spans_ ? 0 : text, index, span.row);
    };
    Masks masks{{}, masks_.size(), band, scoring_.fill, scoring_.causal};
    for (size_t i = 0; i < masks.count; ++i) {
      const Operand& mask = masks_[i];
      const Dims& strides = mask.strides;
      const Index offset =
          text * strides[0] + index * strides[1] + span.position * (strides[2] + strides[3]);
      masks.each[i] = {{frame.data(mask) + offset * size_of(mask.dtype), strides[2], strides[3]},
                       mask.dtype == DType::boolean};
    }
    const Index keys = spans_ ? span.count : key_.shape[2];
    return {of(query_), of(key_), of(value_), of(out_), span.count, keys, masks};
  }

  // A part of the next head, whose short rows lie too far apart for the CPU to look for them.
  void prefetch_next(const Head& head, Index part, Index parts) const {
    const auto prefetch = [&](const Operand& operand, Matrix<float> rows, Index count) {
      if (rows.column_stride != 1 || operand.shape[1] != heads_) return;
      const Index end = part_begin(count, part + 1, parts), width = operand.shape[3];
      for (Index row = part_begin(count, part, parts); row < end; ++row) {
        for (Index at = 0; at < width; at += kCacheLine / sizeof(float)) {
          __builtin_prefetch(rows.at(row, at) + operand.strides[1], 0, 2);
        }
      }
    };
    prefetch(query_, head.query, head.queries);
    prefetch(key_, head.key, head.keys);
    prefetch(value_, head.value, head.keys);
    prefetch(out_, head.out, head.queries);
  }

  // The weight that a query which sees no key gives to each.
  float if_masked(const Head& head) const {
    return scoring_.masked_rows_zero || head.keys == 0 ? 0 : kNaN;
  }

  // Whether a hidden key has no weight, for a query whose largest score is `peak`.
  bool outweighs_hidden(float peak) const { return hides_by_infinity_ || peak > -kLargestScore; }

  // A NaN, an infinity or a huge score shows through a mask. The first strip to ask finds out.
  bool is_ordinary(const Head& head, Verdict& shared) const {
    Verdict verdict;
    __atomic_load(&shared, &verdict, __ATOMIC_RELAXED);
    if (verdict == Verdict::unknown) {
      const auto reaches = [](float limit) {
        return [limit](float x) { return !(std::abs(x) < limit); };
      };
      const float gain = std::abs(scoring_.scale * scoring_.cap.value_or(1)) * depth_;
      const auto is_large = reaches(std::sqrt(kLargestScore / std::max(gain, 1.f)));
      const bool is_extreme = head.query.any(head.queries, depth_, is_large) ||
                              head.key.any(head.keys, depth_, is_large) ||
                              head.value.any(head.keys, features_, reaches(kInfinity)) ||
                              head.masks.may_cancel(head.queries, head.keys);
      verdict = is_extreme ? Verdict::extreme : Verdict::ordinary;
      __atomic_store(&shared, &verdict, __ATOMIC_RELAXED);
    }
    return verdict == Verdict::ordinary;
  }

  void cap(float* scores, Index count) const {
    for_each_vector(count, [&, cap = *scoring_.cap](Index j, auto lanes) {
      lanes.store(scores + j, tanh(lanes.load(scores + j)) * cap);
    });
  }

  void attend(const Head& head, Range which, Verdict& verdict, float* scratch) const {
    const Pieces pieces = column_strips(head.queries);
    which = which & Range{0, pieces.count()};
    if (which.empty()) return;
    Strip storage[kMaxStrips];
    const std::span strips(storage, which.size());
    const auto allowed = [&](const Strip& x) { return head.masks.allowed(x.queries, head.keys); };
    const auto start = [&](Strip& strip, Range keys) {
      strip.keys = keys;
      strip.visited = 0;
      strip.softmax.reset();
      std::fill_n(strip.sums, features_ * kStripColumns, 0);
    };

    for (Index piece = which.begin; Strip& strip : strips) {
      strip.queries = {pieces.begin(piece), pieces.begin(piece + 1)};
      ++piece;
      strip.packed_queries = scratch;
      strip.sums = scratch + depth_ * kStripColumns;
      scratch = strip.sums + 2 * features_ * kStripColumns;
      pack_strip(head.query.at(strip.queries.begin), head.query.column_stride,
                 head.query.row_stride, depth_, strip.queries.size(), strip.packed_queries);
      const Range keys = allowed(strip);
      start(strip, scoring_.skips ? head.masks.within_band(strip.queries, keys) : keys);
    }
    absorb_keys(head, strips, scoring_.skips, scratch);

    for (Strip& strip : strips) {
      const bool is_exact = strip.visited == allowed(strip).size() ||
                            (outweighs_hidden(strip.softmax.lowest_peak(strip.queries.size())) &&
                             is_ordinary(head, verdict));
      if (!is_exact) {
        start(strip, allowed(strip));
        absorb_keys(head, {&strip, 1}, false, scratch);
      }
      strip.softmax.normalize(strip.sums, features_, strip.queries.size(), if_masked(head));
      unpack_strip(strip.sums, features_, strip.queries.size(), head.out.at(strip.queries.begin),
                   head.out.column_stride, head.out.row_stride);
    }
  }

  void absorb_keys(const Head& head, std::span<Strip> strips, bool skips, float* scratch) const {
    Range all{};
    for (const Strip& strip : strips) all = all | strip.keys;
    for (Index first = all.begin; first < all.end; first += kBlockKeys) {
      Range parts[kMaxStrips], block{};
      for (size_t i = 0; i < strips.size(); ++i) {
        parts[i] = strips[i].keys & Range{first, first + kBlockKeys};
        if (skips) parts[i] = head.masks.trimmed(strips[i].queries, parts[i]);
        block = block | parts[i];
      }
      if (block.empty()) continue;

      float* unused = scratch;
      const auto block_of = [&](Matrix<float> rows, Index width) {
        rows.data = rows.at(block.begin);
        if (strips.size() == 1 || (rows.row_stride == width && rows.column_stride == 1))
          return rows;
        copy_tile({rows.data, rows.row_stride, rows.column_stride}, {unused, width, 1},
                  block.size(), width, sizeof(float));
        return Matrix<float>{std::exchange(unused, unused + kBlockKeys * width), width, 1};
      };
      const Matrix<float> keys = block_of(head.key, depth_);
      const Matrix<float> values = block_of(head.value, features_);
      for (size_t i = 0; i < strips.size(); ++i) {
        if (parts[i].empty()) continue;
        const Scores scores{unused, strips[i].queries, parts[i]};
        absorb_block(head, strips[i], scores, keys, values, parts[i].begin - block.begin);
      }
    }
  }

  // The block's keys and values start at the row `first` of theirs.
  void absorb_block(const Head& head, Strip& strip, const Scores& scores, Matrix<float> keys,
                    Matrix<float> values, Index first) const {
    const Index count = scores.keys.size();
    multiply({
        .rows = count,
        .columns = scores.width(),
        .depth = depth_,
        .a = keys.at(first),
        .a_row = keys.row_stride,
        .a_step = keys.column_stride,
        .b = strip.packed_queries,
        .b_step = kStripColumns,
        .c = scores.data,
        .c_row = kStripColumns,
        .scale = scoring_.scale,
    });
    for (Index key = 0; scoring_.cap && key < count; ++key) cap(scores.row(key), scores.width());
    head.masks.apply(scores, scores.row(kBlockKeys));
    strip.softmax.absorb(scores, strip.sums, strip.visited ? features_ : 0);
    multiply({
        .rows = features_,
        .columns = scores.width(),
        .depth = count,
        .a = values.at(first),
        .a_row = values.column_stride,
        .a_step = values.row_stride,
        .b = scores.data,
        .b_step = kStripColumns,
        .c = strip.sums,
        .c_row = kStripColumns,
        .addend = strip.sums,
        .addend_row = kStripColumns,
    });
    strip.visited += count;
  }

  // Reading the keys and the values takes all the time, so the heads that share them go together.
  void run_by_rows(const Frame& frame, const Band& band) const {
    const Index queries = query_.shape[2];
    const Index sharing = std::gcd(heads_ / key_.shape[1], heads_ / value_.shape[1]);
    const Index groups = batch_ * heads_ / sharing;
    const Index wanted =
        std::max(ceil_div(sharing, kMaxRows / queries), ceil_div(threads_, groups));
    const Pieces parts(sharing, 1, wanted);
    for_each_task(threads_, groups * parts.count(), [&](Index task, int thread) {
      const Index part = task % parts.count();
      const Index first = task / parts.count() * sharing + parts.begin(part);
      Head storage[kMaxRows];
      const std::span heads(storage, parts.size(part));
      Range visible{};
      bool may_cancel = false;
      for (Index index = first; Head& head : heads) {
        head = head_at(frame, band, index / heads_, index % heads_);
        ++index;
        may_cancel |= head.masks.may_cancel(queries, head.keys);
        const Range keys = head.masks.allowed({0, queries}, head.keys);
        visible =
            visible | head.masks.trimmed({0, queries}, head.masks.within_band({0, queries}, keys));
      }
      float* scratch = thread_scratch<float>(frame, thread);
      const Range all = heads[0].masks.allowed({0, queries}, heads[0].keys);
      const bool skips =
          scoring_.skips && !visible.empty() && visible.size() < all.size() && !may_cancel;
      if (skips && outweighs_hidden(attend_by_rows(heads, visible, scratch))) return;
      attend_by_rows(heads, all, scratch);
    });
  }

  // Returns the lowest of the queries' largest scores.
  float attend_by_rows(std::span<const Head> heads, Range keys, float* scratch) const {
    const Index queries = heads[0].queries, rows = heads.size() * queries, count = keys.size();
    float* sums = scratch + rows * count;
    const float* query_rows[kMaxRows];
    for (Index row = 0; row < rows; ++row) {
      query_rows[row] = heads[row / queries].query.at(row % queries);
    }
    for (Index i = 0; i < count; ++i) {
      const float* key = heads[0].key.at(keys.begin + i);
      for (Index row = 0; row < rows; ++row) {
        Vec sum{};
        for_each_vector(depth_, [&](Index j, auto lanes) {
          sum += lanes.load(key + j) * lanes.load(query_rows[row] + j);
        });
        scratch[row * count + i] = sum_lanes(sum) * scoring_.scale;
      }
    }

    float lowest_peak = kInfinity, factors[kMaxRows];
    for (Index row = 0; row < rows; ++row) {
      float* scores = scratch + row * count;
      if (scoring_.cap) cap(scores, count);
      heads[row / queries].masks.apply(row % queries, keys, scores);
      const auto score = [&](Index j, auto lanes) { return lanes.load(scores + j, -kInfinity); };
      const auto keep_larger = [](Vec peak, Vec x) { return larger(x, peak); };
      const float peak = fold_vectors(count, -kInfinity, score, keep_larger);
      const float shift = peak == -kInfinity ? 0 : peak;
      const float total = sum_vectors(count, [&](Index j, auto lanes) {
        const Vec weight = exp_nonpositive(score(j, lanes) - shift);
        lanes.store(scores + j, weight);
        return weight;
      });
      factors[row] = total == 0 ? if_masked(heads[0]) : 1 / total;
      lowest_peak = std::min(lowest_peak, peak);
    }

    std::fill_n(sums, rows * features_, 0);
    for (Index first = 0; first < count; first += kBlockKeys) {
      multiply({
          .rows = rows,
          .columns = features_,
          .depth = std::min(kBlockKeys, count - first),
          .a = scratch + first,
          .a_row = count,
          .a_step = 1,
          .b = heads[0].value.at(keys.begin + first),
          .b_step = heads[0].value.row_stride,
          .c = sums,
          .c_row = features_,
          .addend = sums,
          .addend_row = features_,
      });
    }
    for (Index row = 0; row < rows; ++row) {
      for (Index j = 0; j < features_; ++j) {
        *heads[row / queries].out.at(row % queries, j) = sums[row * features_ + j] * factors[row];
      }
    }
    return lowest_peak;
  }

  Operand query_, key_, value_, out_;
  std::vector<Operand> masks_;
  OptionalOperand band_, spans_;
  Scoring scoring_;
  Index batch_, heads_, depth_, features_;
  Index verdicts_at_;  // in the shared scratch, after the band
  bool hides_by_infinity_ = true, goes_by_rows_;
};

void check_masks(const std::vector<Operand>& masks, const OptionalOperand& band, const Dims& scores,
                 bool is_packed) {
  require(masks.size() <= 2, "attention takes two masks at most");
  for (const Operand& mask : masks) {
    mask.expect("a mask", mask.dtype == DType::boolean ? mask.dtype : DType::float32, 4);
    Dims wanted = scores;
    for (int axis = 0; axis < 4; ++axis) {
      // The positions of packed tokens are known, and checked, only in a call.
      if (mask.shape[axis] == 1 || (is_packed && axis >= 2)) wanted[axis] = mask.shape[axis];
    }
    mask.expect_shape("a mask", wanted);
  }
  if (!band) return;
  require(!masks.empty(), "a band needs a mask to limit");
  band->expect("the band", masks[0].dtype, 1);
  if (!is_packed) band->expect_shape("the band", {std::max<Index>(scores[2] + scores[3] - 1, 0)});
}

}  // namespace

StepPtr attention(const Operand& query, const Operand& key, const Operand& value,
                  const std::vector<Operand>& masks, const Scoring& scoring, const Operand& out,
                  int threads, const OptionalOperand& band, const OptionalOperand& spans) {
  query.expect("the query", DType::float32, 4);
  key.expect("the key", DType::float32, 4);
  value.expect("the value", DType::float32, 4);
  out.expect("the destination", DType::float32, 4);
  const Index batch = query.shape[0], heads = query.shape[1], queries = query.shape[2];
  const Index keys = spans ? queries : key.shape[2], features = value.shape[3];
  const auto heads_of = [&](const Operand& x) {
    return x.shape[1] > 0 && heads % x.shape[1] == 0 ? x.shape[1] : heads;
  };
  key.expect_shape("the key", {batch, heads_of(key), keys, query.shape[3]});
  value.expect_shape("the value", {batch, heads_of(value), keys, features});
  out.expect_shape("the destination", {batch, heads, queries, features});
  if (spans) {
    require(batch == 1, "packed tokens have no batch");
    spans->expect("the spans", DType::int64, 2);
    spans->expect_shape("the spans", {spans->shape[0], 3});
  }
  check_masks(masks, band, {spans ? spans->shape[0] : batch, heads, queries, keys}, bool(spans));
  return std::make_unique<Attention>(query, key, value, masks, scoring, band, spans, out, threads);
}

}  // namespace fusion::FUSION_ISA
