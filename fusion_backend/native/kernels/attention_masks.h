// The masks of one head of attention: which keys they hide, and what they do to scores.
#pragma once

#include <array>

#include "kernels/strips.h"

namespace fusion::FUSION_ISA {

// The scores of a block stay in the first-level cache.
constexpr Index kBlockKeys = 6144 / kStripColumns;

// A mask hides a key if it adds this or less to its score, or fills it with this or less. Beside
// scores within kLargestScore of 0, such a key's weight is exactly 0.
constexpr float kHidden = -5e8f, kLargestScore = 1e8f;

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range operator&(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  Range operator|(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

template <class T>
struct Matrix {
  T* data;
  Index row_stride, column_stride;

  T* at(Index row, Index column = 0) const {
    return data + row * row_stride + column * column_stride;
  }

  // Whether `test` holds for an element of a row. It never stops early, so that it is vectorised.
  template <class Test>
  FUSION_INLINE bool any_in_row(Index row, Range columns, const Test& test) const {
    const T* first = at(row, columns.begin);
    std::conditional_t<sizeof(T) == 1, uint8_t, int> found = 0;
    if (column_stride == 1) {
      for (Index i = 0; i < columns.size(); ++i) found |= test(first[i]);
    } else {
      for (Index i = 0; i < columns.size(); ++i) found |= test(first[i * column_stride]);
    }
    return found;
  }

  template <class Test>
  bool any(Index rows, Index columns, const Test& test) const {
    for (Index row = 0; row < (row_stride ? rows : 1); ++row) {
      if (any_in_row(row, {0, columns}, test)) return true;
    }
    return false;
  }
};

// The scores of some keys, a row for each, against some queries.
struct Scores {
  float* data;
  Range queries, keys;

  Index width() const { return round_up(queries.size(), kLanes); }
  float* row(Index key) const { return data + key * kStripColumns; }
};

FUSION_INLINE float as_addend(float value) { return value; }
FUSION_INLINE float as_addend(uint8_t attends) { return attends ? 0 : -kInfinity; }
FUSION_INLINE bool is_visible(float addend) { return !(addend <= kHidden); }
FUSION_INLINE bool is_visible(uint8_t attends) { return attends; }

// A mask that depends on query - key alone, as addends. A vector can be read at any of them.
struct Band {
  const float* diagonal = nullptr;  // the main one
  Range visible = {};               // the values of query - key outside which all is hidden
};

struct Mask {
  Matrix<const std::byte> bytes;  // its strides count elements
  bool is_boolean;

  template <class Body>
  auto visit(const Body& body) const {
    const auto as = [&]<class T>(T) {
      const T* data = reinterpret_cast<const T*>(bytes.data);
      return body(Matrix<const T>{data, bytes.row_stride, bytes.column_stride});
    };
    return is_boolean ? as(uint8_t{}) : as(float{});
  }
};

struct Masks {
  std::array<Mask, 2> each;
  size_t count;
  Band band;                  // it limits the first mask, which counts as the smaller of the two
  std::optional<float> fill;  // takes the place of a hidden score, even of one that is NaN
  bool causal;

  // The keys that the causal mask leaves to the queries.
  Range allowed(Range queries, Index keys) const {
    return {0, causal ? std::min(keys, queries.end) : keys};
  }

  Range within_band(Range queries, Range keys) const {
    if (!band.diagonal) return keys;
    return keys & Range{queries.begin - band.visible.end + 1, queries.end - band.visible.begin};
  }

  // `keys`, less those at either end that a mask hides from all the queries.
  Range trimmed(Range queries, Range keys) const {
    for (size_t i = 0; i < count && !keys.empty(); ++i) {
      keys = each[i].visit([&](auto mask) { return visible_part(mask, queries, keys); });
    }
    return keys;
  }

  // Whether one mask might bring back a key that the other hides.
  bool may_cancel(Index queries, Index keys) const {
    const auto is_large = [](auto x) { return !(as_addend(x) < kLargestScore); };
    const auto has_large = [&](auto mask) { return mask.any(queries, keys, is_large); };
    return count == 2 && std::ranges::any_of(each, [&](const Mask& mask) {
             return !mask.is_boolean && mask.visit(has_large);
           });
  }

  // `scratch` has room for two blocks of scores.
  void apply(const Scores& scores, float* scratch) const {
    for (size_t i = 0; i < count; ++i) {
      each[i].visit([&](auto mask) { apply_to_block(mask, i == 0, scores, scratch); });
    }
    for (Index key = 0; causal && key < scores.keys.size(); ++key) {
      const Index earlier = scores.keys.begin + key - scores.queries.begin;
      if (earlier > 0) {
        std::fill_n(scores.row(key), std::min(earlier, scores.queries.size()), -kInfinity);
      }
    }
  }

  // For one query, whose scores lie side by side.
  void apply(Index query, Range keys, float* scores) const {
    for (size_t i = 0; i < count; ++i) {
      const bool fills = fill && each[i].is_boolean, is_banded = i == 0 && band.diagonal;
      each[i].visit([&](auto mask) {
        for (Index key = keys.begin; key < keys.end; ++key) {
          float addend = as_addend(*mask.at(query, key));
          if (is_banded) addend = std::min(addend, band.diagonal[query - key]);
          float& score = scores[key - keys.begin];
          score = fills && addend != 0 ? *fill : score + addend;
        }
      });
    }
    for (Index key = std::max(query + 1, keys.begin); causal && key < keys.end; ++key) {
      scores[key - keys.begin] = -kInfinity;
    }
  }

 private:
  template <class T>
  static Range visible_part(Matrix<const T> mask, Range queries, Range keys) {
    constexpr Index kRun = 64;
    if (mask.row_stride == 0) queries.end = queries.begin + 1;
    const auto shows = [&](Index first, Index count) {
      for (Index query = queries.begin; query < queries.end; ++query) {
        const auto test = [](T x) { return is_visible(x); };
        if (mask.any_in_row(query, {first, first + count}, test)) return true;
      }
      return false;
    };
    if (shows(keys.begin, 1) && shows(keys.end - 1, 1)) return keys;
    // By whole runs, and then by halves of the run that shows a key.
    while (keys.size() >= kRun && !shows(keys.begin, kRun)) keys.begin += kRun;
    while (keys.size() >= kRun && !shows(keys.end - kRun, kRun)) keys.end -= kRun;
    for (Index run = kRun / 2; run > 0; run /= 2) {
      if (keys.size() >= run && !shows(keys.begin, run)) keys.begin += run;
      if (keys.size() >= run && !shows(keys.end - run, run)) keys.end -= run;
    }
    return keys;
  }

  // Whether a mask says the same to every query, as one that was made from padding does.
  template <class T>
  static bool is_uniform(Matrix<const T> mask, Index queries, Index keys) {
    for (Index query = 1; query < queries && mask.row_stride != 0; ++query) {
      if (mask.column_stride != 1 || std::memcmp(mask.data, mask.at(query), keys * sizeof(T))) {
        return false;
      }
    }
    return true;
  }

  template <class T>
  void apply_to_block(Matrix<const T> mask, bool is_first, const Scores& scores,
                      float* scratch) const {
    const Index queries = scores.queries.size(), keys = scores.keys.size(), width = scores.width();
    const bool fills = fill && !std::is_same_v<T, float>, is_banded = is_first && band.diagonal;
    const Index offset = scores.queries.begin - scores.keys.begin;
    const Vec filling = splat(fill.value_or(0));
    const auto apply_row = [&](Index key, const auto& addend_at) {
      float* row = scores.row(key);
      for (Index j = 0; j < width; j += kLanes) {
        Vec addend = addend_at(j);
        if (is_banded) addend = smaller(load(band.diagonal + offset + j - key), addend);
        const Vec sum = load(row + j) + addend;
        store(row + j, fills ? (addend == 0 ? sum : filling) : sum);
      }
    };

    mask.data = mask.at(scores.queries.begin, scores.keys.begin);
    if (is_uniform(mask, queries, keys)) {
      for (Index key = 0; key < keys; ++key) {
        const float addend = as_addend(*mask.at(0, key));
        if (addend != 0 || is_banded) apply_row(key, [&](Index) { return splat(addend); });
      }
      return;
    }
    if constexpr (std::is_same_v<T, float>) {
      pack_strip(mask.data, mask.column_stride, mask.row_stride, keys, queries, scratch);
    } else {
      float* by_query = scratch + kBlockKeys * kStripColumns;
      for (Index query = 0; query < queries; ++query) {
        for (Index key = 0; key < keys; ++key) {
          by_query[query * kBlockKeys + key] = as_addend(*mask.at(query, key));
        }
      }
      pack_strip(by_query, 1, kBlockKeys, keys, queries, scratch);
    }
    for (Index key = 0; key < keys; ++key) {
      apply_row(key, [&](Index j) { return load(scratch + key * kStripColumns + j); });
    }
  }
};

}  // namespace fusion::FUSION_ISA
