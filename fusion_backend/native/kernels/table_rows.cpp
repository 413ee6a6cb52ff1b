#include "kernels/table_rows.h"

#include <functional>

#include "kernels/ids.h"
#include "kernels/quantize.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr Index kLineFloats = kCacheLine / sizeof(float);
constexpr int kStripVectors = 8;
// More rows than this make too many passes to add up one after another.
constexpr Index kLongSum = 512;

// Calls visit(entry, row, column, position) for each id of the cells, until it returns false.
template <class Visit>
FUSION_INLINE bool for_each_id(Index columns, Index length, Cells cells, Index pitch,
                               const Visit& visit) {
  if (columns == 1 && length == 1) {
    for (Index cell = 0; cell < cells.count; ++cell) {
      if (!visit(cell * pitch, cells.row + cell, 0, 0)) return false;
    }
    return true;
  }
  for (Index cell = 0; cell < cells.count; ++cell) {
    for (Index l = 0; l < length; ++l) {
      if (!visit(cell * pitch + l, cells.row, cells.column, l)) return false;
    }
    if (++cells.column == columns) cells = {cells.row + 1, 0, cells.count};
  }
  return true;
}

// A max starts from its first row and passes over any later NaN, as eager's does.
template <bool kMax, class T>
FUSION_INLINE T accumulate(T total, T value) {
  return kMax ? (value > total ? value : total) : total + value;
}

// Adding to a negative zero changes nothing, so a single row comes through as it is.
constexpr float kStart = -0.0f;

// The first entry that is not skipped, or `length`.
Index first_entry(RowList list, Index length) {
  return std::find_if(list.rows, list.rows + length, std::identity{}) - list.rows;
}

// 0 if all entries are skipped, and else their number for a mean, or 1.
Index divisor_of(RowList list, Index length, bool mean) {
  const auto is_row = [](const float* row) { return row != nullptr; };
  return mean ? std::count_if(list.rows, list.rows + length, is_row)
              : std::any_of(list.rows, list.rows + length, is_row);
}

template <class T>
FUSION_INLINE T finish(T total, Index divisor) {
  return divisor == 1 ? total : divisor == 0 ? T{} : total / static_cast<float>(divisor);
}

// One pass over the destination, which adds `count` entries to what the passes before it left.
struct Pass {
  RowList list;
  Index count;
  const float* const* next_rows;  // `count` entries that will be read after these
  const float* start;             // the totals so far, or null if there are none
  Index divisor;
};

template <bool kMax, bool kWeighted>
FUSION_INLINE void run_pass(const Pass& pass, float* target, Index width) {
  const auto strip = [&](Index column, auto vectors, auto lanes) __attribute__((always_inline)) {
    constexpr Index kWidth = vectors * kLanes;
    // While one strip is summed the next is fetched: of these rows, or else of those that follow.
    const bool last = column + kWidth >= width;
    const float* const* next_rows = last ? pass.next_rows : pass.list.rows;
    const Index next_column = last ? 0 : column + kWidth;
    Vec totals[vectors.value];
#pragma GCC unroll 8
    for (int v = 0; v < vectors.value; ++v) {
      totals[v] = kMax && pass.start ? lanes.load(pass.start + column + v * kLanes) : splat(kStart);
    }
    for (Index i = 0; i < pass.count; ++i) {
      if (vectors == kStripVectors && next_rows[i]) {
        for (Index at = 0; at < kWidth; at += kLineFloats) {
          __builtin_prefetch(next_rows[i] + next_column + at);
        }
      }
      const float* const row = pass.list.rows[i];
      if (!row) continue;
      for (int v = 0; v < vectors; ++v) {
        const Vec value = lanes.load(row + column + v * kLanes);
        totals[v] = accumulate<kMax>(totals[v], kWeighted ? value * pass.list.weights[i] : value);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < vectors.value; ++v) {
      // A sum takes in the earlier passes last, so that their size does not coarsen each addition.
      if (!kMax && pass.start) totals[v] += lanes.load(pass.start + column + v * kLanes);
      lanes.store(target + column + v * kLanes, finish(totals[v], pass.divisor));
    }
  };
  for_each_strip<kStripVectors>(0, width, strip);
}

template <bool kMax, bool kWeighted>
void reduce_dense(bool mean, RowList list, Index length, Tile out, Index rows, Index width) {
  // Wide rows tend to start in the same sets of the cache, which has room for about this many.
  constexpr Index kWide = 256, kWideRowsAtOnce = 9;
  const Index at_once = width >= kWide ? kWideRowsAtOnce : kLeaf;
  for (Index row = 0; row < rows; ++row, list = list.from(length)) {
    float* const target = static_cast<float*>(out.data) + row * out.row_stride;
    const Index first = kMax ? first_entry(list, length) : length;
    const float* start = first < length ? list.rows[first] : nullptr;
    Index done = 0;
    do {
      const Index count = std::min(at_once, length - done);
      const Index next = std::min(done + count, (rows - row) * length - count);
      const Index divisor = done + count < length ? 1 : divisor_of(list, length, mean);
      run_pass<kMax, kWeighted>({list.from(done), count, list.rows + next, start, divisor}, target,
                                width);
      start = target;
      done += count;
    } while (done < length);
  }
}

template <bool kMax>
void reduce_strided(bool mean, RowList list, Index length, Tile out, Index rows, Index width) {
  for (Index row = 0; row < rows; ++row, list = list.from(length)) {
    const Index divisor = divisor_of(list, length, mean);
    const Index first = kMax ? first_entry(list, length) : length;
    for (Index column = 0; column < width; ++column) {
      float total = first < length ? list.rows[first][column * list.strides[first]] : kStart;
      for (Index i = 0; i < length; ++i) {
        if (!list.rows[i]) continue;
        const float weight = list.weights ? list.weights[i] : 1;
        total = accumulate<kMax>(total, list.rows[i][column * list.strides[i]] * weight);
      }
      static_cast<float*>(out.data)[row * out.row_stride + column * out.column_stride] =
          finish(total, divisor);
    }
  }
}

void sum_pairwise(bool mean, RowList list, Index length, Tile out, Index rows, Index width) {
  for (Index row = 0; row < rows; ++row, list = list.from(length)) {
    float* const target = static_cast<float*>(out.data) + row * out.row_stride;
    const Index divisor = divisor_of(list, length, mean);
    for_each_strip<kStripVectors>(0, width, [&](Index column, auto vectors, auto lanes) {
      using Totals = std::array<Vec, vectors.value>;
      const auto leaf = [=](Index begin, Index end) __attribute__((flatten)) {
        Totals totals{};
        for (Index i = begin; i < end; ++i) {
          if (!list.rows[i]) continue;
          const float weight = list.weights ? list.weights[i] : 1;
          for (int v = 0; v < vectors; ++v) {
            totals[v] += lanes.load(list.rows[i] + column + v * kLanes) * weight;
          }
        }
        return totals;
      };
      const Totals totals = fold_halves(0, length, kLeaf, leaf, [](Totals a, const Totals& b) {
        return combine_each(a, b, std::plus{});
      });
      for (int v = 0; v < vectors; ++v) {
        lanes.store(target + column + v * kLanes, finish(totals[v], divisor));
      }
    });
  }
}

void sum_wide(bool mean, RowList list, Index length, Tile out, Index rows, Index width) {
  constexpr Index kStrip = 256;
  double totals[kStrip];
  for (Index row = 0; row < rows; ++row, list = list.from(length)) {
    float* const target = static_cast<float*>(out.data) + row * out.row_stride;
    const Index divisor = divisor_of(list, length, mean);
    const double scale = divisor ? 1.0 / divisor : 0;
    for (Index column = 0; column < width; column += kStrip) {
      const Index count = std::min(kStrip, width - column);
      std::fill_n(totals, count, divisor ? kStart : 0);
      for (Index i = 0; i < length; ++i) {
        if (!list.rows[i]) continue;
        const double weight = list.weights ? list.weights[i] : 1;
        const Index stride = list.strides ? list.strides[i] : 1;
        const auto add = [&](const auto* row) {
          row += column * stride;
          for (Index at = 0; at < count; ++at) totals[at] += row[at * stride] * weight;
        };
        list.of_bytes ? add(reinterpret_cast<const int8_t*>(list.rows[i])) : add(list.rows[i]);
      }
      for (Index at = 0; at < count; ++at) {
        target[(column + at) * out.column_stride] = totals[at] * scale;
      }
    }
  }
}

template <bool kMax>
void reduce_bytes(bool mean, RowList list, Index length, Tile out, Index rows, Index width) {
  const ByteCode code({}, DType::int8);
  for (Index row = 0; row < rows; ++row, list = list.from(length)) {
    float* const target = static_cast<float*>(out.data) + row * out.row_stride;
    const Index divisor = divisor_of(list, length, mean);
    for_each_strip<4>(0, width, [&](Index column, auto vectors, auto lanes) {
      Vec totals[vectors.value];
      for (Vec& total : totals) total = splat(kMax ? -kInfinity : kStart);
      for (Index i = 0; i < length; ++i) {
        if (!list.rows[i]) continue;
        const uint8_t* bytes = reinterpret_cast<const uint8_t*>(list.rows[i]) + column;
        for (int v = 0; v < vectors; ++v) {
          const Vec value = code.decode_first(bytes + v * kLanes, lanes.count) * list.weights[i];
          totals[v] = accumulate<kMax>(totals[v], value);
        }
      }
      for (int v = 0; v < vectors; ++v) {
        const Vec result = finish(totals[v], divisor);
        float* const to = target + (column + v * kLanes) * out.column_stride;
        if (out.column_stride == 1) {
          lanes.store(to, result);
        } else {
          for (Index at = 0; at < lanes.count; ++at) to[at * out.column_stride] = result[at];
        }
      }
    });
  }
}

// For rows of a vector or more. The last vector overlaps the one before it.
void gather(const float* const* list, Tile out, Index rows, Index width) {
  for (Index row = 0; row < rows; ++row) {
    float* const target = static_cast<float*>(out.data) + row * out.row_stride;
    const float* const source = list[row];
    if (!source) {
      std::fill_n(target, width, 0.0f);
      continue;
    }
    for (Index at = 0; at < width - kLanes; at += kLanes) store(target + at, load(source + at));
    store(target + width - kLanes, load(source + width - kLanes));
  }
}

}  // namespace

void check_term(const Term& term, const Dims& shape) {
  term.table.expect("a table", term.table_scales ? DType::int8 : DType::float32, 2);
  if (term.table_scales) {
    term.table_scales->expect("a table's scales", DType::float32);
    term.table_scales->expect_shape("a table's scales", {term.table.shape[0]});
    require(term.table.is_dense(1), "the rows of an int8 table must be dense");
  }
  term.table.expect_shape("a table", {term.table.shape[0], shape[2]});
  term.ids.expect_rank("ids", 3);
  term.ids.expect_shape("ids", {shape[0], shape[1], term.ids.shape[2]});
  if (term.offsets) {
    term.offsets->expect("offsets", DType::int64);
    term.offsets->expect_shape("offsets", {shape[1], term.ids.shape[2]});
  }
  if (term.weights) {
    term.weights->expect("weights", DType::float32);
    term.weights->expect_shape("weights", term.ids.shape);
  }
}

void check_row_reduction(Reduction reduction, bool weighted) {
  require(reduction <= Reduction::max, "rows are reduced by sum, mean or max");
  require(reduction != Reduction::max || !weighted, "a max of rows takes no weights");
}

RowFinder::RowFinder(const Term& term)
    : list_rows_(with_type(term.ids.dtype,
                           [&]<class Id>(Id) {
                             return term.table_scales ? &RowFinder::list_rows_of<Id, int8_t>
                                                      : &RowFinder::list_rows_of<Id, float>;
                           })),
      columns_(term.ids.shape[1]),
      length_(term.ids.shape[2]),
      table_rows_(term.table.shape[0]),
      skip_(term.skip.value_or(-1)),
      prefetch_ahead_(std::clamp<Index>(term.table.shape[1] - 1, 0, kLineFloats)),
      table_(term.table),
      ids_(term.ids),
      offsets_(term.offsets),
      weights_(term.weights),
      table_scales_(term.table_scales) {}

template <class Id, class Element>
bool RowFinder::list_rows_of(const Frame& frame, Cells cells, Index first_column, RowList list,
                             Index pitch) const {
  static constexpr Index kZero = 0;
  const Id* ids = ids_.data<Id>(frame);
  const Index* offsets = offsets_.data(frame, &kZero);
  const Element* table = table_.data<Element>(frame) + table_.at(0, 0, first_column);
  const float* scales = table_scales_.data(frame);
  // With a copy of this, the compiler can keep it in registers across the loop's stores.
  const auto list_row = [=, *this](Index entry, Index row, Index column, Index l) {
    const Index id = to_id(ids[ids_.at(row, column, l)], offsets[offsets_.at(0, column, l)]);
    if (!is_inside(id, table_rows_)) return false;
    const Element* found = table + table_.at(0, id, 0);
    __builtin_prefetch(found);
    __builtin_prefetch(found + prefetch_ahead_);
    list.rows[entry] = id == skip_ ? nullptr : reinterpret_cast<const float*>(found);
    if (sizeof(Element) == 1) list.weights[entry] *= scales[table_scales_.at(0, 0, id)];
    return true;
  };
  return for_each_id(columns_, length_, cells, pitch, list_row);
}

void RowFinder::list_weights_and_strides(const Frame& frame, Cells cells, RowList list,
                                         Index pitch) const {
  static constexpr float kOne = 1;
  const float* weights = weights_.data(frame, &kOne);
  for_each_id(columns_, length_, cells, pitch, [&](Index entry, Index row, Index column, Index l) {
    if (list.weights) list.weights[entry] = weights[weights_.at(row, column, l)];
    if (list.strides) list.strides[entry] = table_.at(0, 0, 1);
    return true;
  });
}

void reduce_rows(Reduction reduction, bool wide, RowList list, Index length, Tile out, Index rows,
                 Index width) {
  const bool max = reduction == Reduction::max;
  auto* reduce = max ? reduce_dense<true, false> : reduce_dense<false, false>;
  if (!max && length > kLongSum) {
    reduce = wide || list.strides || list.of_bytes ? sum_wide : sum_pairwise;
  } else if (list.of_bytes) {
    reduce = max ? reduce_bytes<true> : reduce_bytes<false>;
  } else if (!max && (wide ? length > 1 : list.strides && length > kLeaf)) {
    reduce = sum_wide;
  } else if (list.strides) {
    reduce = max ? reduce_strided<true> : reduce_strided<false>;
  } else if (list.weights) {
    reduce = reduce_dense<false, true>;
  } else if (length == 1 && width >= kLanes) {
    return gather(list.rows, out, rows, width);
  }
  reduce(reduction == Reduction::mean, list, length, out, rows, width);
}

std::optional<BadId> find_bad_id(const Frame& frame, const Term& term, int source, Index& rows) {
  const Operand& ids = term.ids;
  const Cells cells{0, 0, std::min(rows, ids.shape[0]) * ids.shape[1]};
  std::optional<BadId> bad;
  const Grid<Index> offsets(term.offsets);
  for_each_id(ids.shape[1], ids.shape[2], cells, 0, [&](Index, Index row, Index column, Index l) {
    const Index position = row * ids.strides[0] + column * ids.strides[1] + l * ids.strides[2];
    const Index offset = term.offsets ? offsets.data(frame)[offsets.at(0, column, l)] : 0;
    const Number id = id_at(frame, ids, position, offset);
    if (is_between(id, 0, term.table.shape[0])) return true;
    bad = {source, ids.slot, ids.offset + position, id};
    rows = row;
    return false;
  });
  return bad;
}

}  // namespace fusion::FUSION_ISA
