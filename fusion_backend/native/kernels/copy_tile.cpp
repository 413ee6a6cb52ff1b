// Moving a tile, with a loop for each kind of strides.
#include "kernels/convert.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace fusion::FUSION_ISA {
namespace {

// Rows of kPiece bytes or more. The last piece overlaps the one before it, so there is no tail.
template <Index kPiece>
void copy_in_pieces(const std::byte* from, Index from_stride, std::byte* to, Index to_stride,
                    Index rows, Index bytes) {
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) {
      return copy_in_pieces<kPiece / 2>(from, from_stride, to, to_stride, rows, bytes);
    }
  }
  using Piece [[gnu::vector_size(kPiece), gnu::aligned(1)]] = char;
  const auto move = [](std::byte* target, const std::byte* source) {
    *reinterpret_cast<Piece*>(target) = *reinterpret_cast<const Piece*>(source);
  };
  for (Index row = 0; row < rows; ++row, from += from_stride, to += to_stride) {
    for (Index at = 0; at < bytes - kPiece; at += kPiece) move(to + at, from + at);
    move(to + bytes - kPiece, from + bytes - kPiece);
  }
}

void copy_rows(const std::byte* from, Index from_stride, std::byte* to, Index to_stride, Index rows,
               Index bytes) {
  constexpr Index kWorthACall = 512;
  if (bytes < kWorthACall) {
    return copy_in_pieces<sizeof(Vec)>(from, from_stride, to, to_stride, rows, bytes);
  }
  for (Index row = 0; row < rows; ++row) {
    std::memmove(to + row * to_stride, from + row * from_stride, bytes);
  }
}

template <class T>
void copy_elements(const Tile& from, const Tile& to, Index rows, Index columns) {
  // A loop over a few columns would spend its time starting and ending.
  constexpr Index kFewColumns = 8, kStrip = 128;
  const T* const source = static_cast<const T*>(from.data);
  T* const target = static_cast<T*>(to.data);
  const auto copy_line = [](const T* in, Index in_stride, T* out, Index out_stride, Index count) {
    if (in_stride == 0 && out_stride == 1) {
      std::fill_n(out, count, T{*in});
    } else {
#pragma GCC unroll 4
      for (Index i = 0; i < count; ++i) out[i * out_stride] = in[i * in_stride];
    }
  };
  if (columns >= kFewColumns || rows <= columns) {
    for (Index row = 0; row < rows; ++row) {
      copy_line(source + row * from.row_stride, from.column_stride, target + row * to.row_stride,
                to.column_stride, columns);
    }
    return;
  }
  for (Index row = 0; row < rows; row += kStrip) {
    for (Index column = 0; column < columns; ++column) {
      copy_line(source + row * from.row_stride + column * from.column_stride, from.row_stride,
                target + row * to.row_stride + column * to.column_stride, to.row_stride,
                std::min(kStrip, rows - row));
    }
  }
}

// Repeats one element along each row, of a vector or more. The last overlaps the one before it.
void spread(const uint32_t* from, Index from_stride, float* to, Index to_stride, Index rows,
            Index columns) {
  for (Index row = 0; row < rows; ++row, to += to_stride) {
    const Vec value = Vec(BitsVec{} + from[row * from_stride]);
    for (Index at = 0; at < columns - kLanes; at += kLanes) store(to + at, value);
    store(to + columns - kLanes, value);
  }
}

// Swaps the two blocks of kBlock by kBlock off the diagonal of each block of twice that size.
template <int kBlock, class Line, int... kLane>
FUSION_INLINE void swap_blocks(Line* lines, std::integer_sequence<int, kLane...> lanes) {
  constexpr int kSide = sizeof...(kLane);
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    if (i & kBlock) continue;
    const Line a = lines[i], b = lines[i + kBlock];
    lines[i] = shuffle<(kLane & kBlock ? kSide + kLane - kBlock : kLane)...>(a, b);
    lines[i + kBlock] = shuffle<(kLane & kBlock ? kSide + kLane : kLane + kBlock)...>(a, b);
  }
  if constexpr (kBlock > 1) swap_blocks<kBlock / 2>(lines, lanes);
}

// to[row][column] = from[column][row], at least 4 by 4. The last squares overlap their neighbours.
template <int kSide = kLanes>
void transpose(const float* from, Index from_stride, float* to, Index to_stride, Index rows,
               Index columns) {
  if constexpr (kSide > 4) {
    if (std::min(rows, columns) < kSide) {
      return transpose<kSide / 2>(from, from_stride, to, to_stride, rows, columns);
    }
  }
  using Line [[gnu::vector_size(kSide * sizeof(float))]] = int32_t;
  const auto square = [&](Index row, Index column) __attribute__((always_inline)) {
    Line lines[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      std::memcpy(&lines[i], from + (column + i) * from_stride + row, sizeof(Line));
    }
    swap_blocks<kSide / 2>(lines, std::make_integer_sequence<int, kSide>{});
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      std::memcpy(to + (row + i) * to_stride + column, &lines[i], sizeof(Line));
    }
  };
  constexpr Index kStrip = kCacheLine / sizeof(float);
  for (Index row_strip = 0; row_strip < rows; row_strip += kStrip) {
    for (Index column_strip = 0; column_strip < columns; column_strip += kStrip) {
      for (Index r = row_strip; r < std::min(row_strip + kStrip, rows); r += kSide) {
        for (Index c = column_strip; c < std::min(column_strip + kStrip, columns); c += kSide) {
          square(std::min(r, rows - kSide), std::min(c, columns - kSide));
        }
      }
    }
  }
}

}  // namespace

void copy_tile(Tile from, Tile to, Index rows, Index columns, Index element_size) {
  if (rows == 0 || columns == 0) return;
  if (columns == 1 || (to.column_stride != 1 && to.row_stride == 1 && rows > 1)) {
    std::swap(rows, columns);
    std::swap(from.row_stride, from.column_stride);
    std::swap(to.row_stride, to.column_stride);
  }
  const bool dense_words = to.column_stride == 1 && element_size == sizeof(float);
  if (to.column_stride == 1 && from.column_stride == 1) {
    copy_rows(static_cast<const std::byte*>(from.data), from.row_stride * element_size,
              static_cast<std::byte*>(to.data), to.row_stride * element_size, rows,
              columns * element_size);
  } else if (dense_words && from.column_stride == 0 && columns >= kLanes) {
    spread(static_cast<const uint32_t*>(from.data), from.row_stride, static_cast<float*>(to.data),
           to.row_stride, rows, columns);
  } else if (dense_words && from.row_stride == 1 && rows >= 4 && columns >= 4) {
    transpose(static_cast<const float*>(from.data), from.column_stride,
              static_cast<float*>(to.data), to.row_stride, rows, columns);
  } else {
    with_size(element_size, [&]<class T>(T) { copy_elements<T>(from, to, rows, columns); });
  }
}

}  // namespace fusion::FUSION_ISA
