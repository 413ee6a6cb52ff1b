// A panel is a row of strips, each [depth / 4][strip columns][4]. A tile of one strip lives in
// registers. The sums of a few tiles of each strip are finished together, from the first-level
// cache.
#include "kernels/int8_product.h"

#define FUSION_UNROLL _Pragma("GCC unroll 8")

namespace fusion::FUSION_ISA {
namespace {

constexpr int kStripVectors = kInt8StripColumns / kLanes;
constexpr Index kFinishedRows = 24, kDepthwiseRows = 3;

using PackedVec [[gnu::aligned(1)]] = IntVec;

FUSION_INLINE IntVec four_bytes(const uint8_t* from) {
  int32_t group;
  std::memcpy(&group, from, sizeof group);
  return IntVec{} + group;
}

// These are in assembly so that one build has VNNI too, and since compilers spill the sums
// otherwise.
#if FUSION_LANES == 16
#define FUSION_VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif FUSION_LANES == 8
#define FUSION_VNNI(name, sum, a, b) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#else
#define FUSION_VNNI(name, sum, a, b) (void(sum), void(a), void(b), __builtin_trap())
#endif

// Adds to each lane the products of its four bytes of `a` and `b`, and of `next_a` and `next_b`.
FUSION_INLINE void add_products(IntVec& sum, IntVec a, IntVec b, IntVec next_a,
                                const PackedVec& next_b) {
#if FUSION_LANES > 4
  const IntVec ones = IntVec{} + 0x10001;
  IntVec first, second;
  asm("vpmaddubsw %4, %3, %1\n\t"
      "vpmaddubsw %6, %5, %2\n\t"
      "vpaddw %2, %1, %1\n\t"
      "vpmaddwd %7, %1, %1\n\t"
      "vpaddd %1, %0, %0"
      : "+v"(sum), "=&v"(first), "=&v"(second)
      : "v"(a), "v"(b), "v"(next_a), "m"(next_b), "v"(ones));
#else
  const auto product = [](IntVec x, IntVec w, int shift) {
    return BitsVec((x >> shift & 0xff) * (IntVec(BitsVec(w) << (24 - shift)) >> 24));
  };
  for (int shift = 0; shift < 32; shift += 8) {
    sum = IntVec(BitsVec(sum) + product(a, b, shift) + product(next_a, next_b, shift));
  }
#endif
}

// Adds to each lane its byte of `a` times the int16 in the lower half of `b`.
template <bool kVnni>
FUSION_INLINE void add_product(IntVec& sum, IntVec a, IntVec b) {
  if constexpr (kVnni) {
    FUSION_VNNI("vpdpwssd", sum, a, b);
  } else {
#if FUSION_LANES > 4
    asm("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "+&v"(a) : "v"(b));
#else
    sum = IntVec(BitsVec(sum) + BitsVec(a * (IntVec(BitsVec(b) << 16) >> 16)));
#endif
  }
}

// A walk over memory, with one step for each step of a tile.
struct Prefetch {
  uintptr_t address;
  Index step;
};

// The sums of some rows of a strip, in registers.
template <bool kVnni, int kRows, int kVectors>
struct Tile {
  IntVec sums[kRows][kVectors];
  const uint8_t* rows[kRows];

  // The next eight bytes of each row. With VNNI they go in two steps, which read `b` only once.
  FUSION_INLINE void add_eight(Index at, const PackedVec* b) {
    FUSION_UNROLL for (int step = 0; step < (kVnni ? 2 : 1); ++step) {
      IntVec across[kVectors];
      FUSION_UNROLL for (int j = 0; j < kVectors; ++j) across[j] = b[step * kStripVectors + j];
      FUSION_UNROLL for (int i = 0; i < kRows; ++i) {
        const IntVec a = four_bytes(rows[i] + at + 4 * step);
        FUSION_UNROLL for (int j = 0; j < kVectors; ++j) {
          if constexpr (kVnni) {
            FUSION_VNNI("vpdpbusd", sums[i][j], a, across[j]);
          } else {
            add_products(sums[i][j], a, across[j], four_bytes(rows[i] + at + 4),
                         b[kStripVectors + j]);
          }
        }
      }
    }
  }

  FUSION_INLINE void add_runs(const Int8Product& p, Index column, Prefetch& prefetch) {
    auto b = reinterpret_cast<const PackedVec*>(p.b + column * p.run_depth * p.run_count);
    auto [ahead, step] = prefetch;
    for (Index run = 0; run < p.run_count; ++run) {
      Index at = p.run_offsets[run] + p.first_input;
      const Index end = at + p.run_depth;
      do {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        add_eight(at, b);
        ahead += step;
        b += 2 * kStripVectors;
      } while ((at += kInt8DepthUnit) != end);
    }
    prefetch.address = ahead;
  }

  template <int kFlip>
  FUSION_INLINE void add_taps(const Int8Product& p, Index column) {
    auto b = reinterpret_cast<const PackedVec*>(p.b) + column / kLanes;
    for (Index tap = 0; tap < p.run_count; ++tap, b += kInt8PanelColumns / kLanes) {
      const Index at = p.run_offsets[tap] + p.first_input + column;
      FUSION_UNROLL for (int j = 0; j < kVectors; ++j) {
        const IntVec weights = b[j];
        FUSION_UNROLL for (int i = 0; i < kRows; ++i) {
          add_product<kVnni>(sums[i][j], widened(rows[i] + at + j * kLanes) ^ kFlip, weights);
        }
      }
    }
  }
};

template <Int8Kind kKind, bool kVnni, int kRows, int kVectors>
FUSION_INLINE void sum_tile(const Int8Product& p, const uint8_t* const* starts, Index column,
                            Prefetch& prefetch, int32_t* sums) {
  Tile<kVnni, kRows, kVectors> tile;
  const PackedVec* offsets = reinterpret_cast<const PackedVec*>(p.offsets + column);
  FUSION_UNROLL for (int i = 0; i < kRows; ++i) {
    tile.rows[i] = starts[i];
    FUSION_UNROLL for (int j = 0; j < kVectors; ++j) tile.sums[i][j] = offsets[j];
  }
  if constexpr (kKind == Int8Kind::dense) {
    tile.add_runs(p, column, prefetch);
  } else {
    tile.template add_taps<kKind == Int8Kind::signed_depthwise ? 0x80 : 0>(p, column);
  }
  FUSION_UNROLL for (int i = 0; i < kRows; ++i) {
    IntVec* to = reinterpret_cast<IntVec*>(sums + i * kInt8PanelColumns + column);
    FUSION_UNROLL for (int j = 0; j < kVectors; ++j) to[j] = tile.sums[i][j];
  }
}

// Rows [row, end) of one strip, in the tallest tiles that fit.
template <Int8Kind kKind, bool kVnni, int kVectors,
          int kRows = kKind == Int8Kind::dense ? kInt8TileRows : kDepthwiseRows>
__attribute__((noinline)) void sum_rows(const Int8Product& p, Index row, Index end, Index column,
                                        Prefetch& prefetch, int32_t* sums) {
  for (; row + kRows <= end; row += kRows, sums += kRows * kInt8PanelColumns) {
    sum_tile<kKind, kVnni, kRows, kVectors>(p, p.starts + row, column, prefetch, sums);
  }
  if constexpr (kRows > 1) {
    if (row < end) sum_rows<kKind, kVnni, kVectors, kRows - 1>(p, row, end, column, prefetch, sums);
  }
}

template <bool kVnni, int kVectors = kStripVectors>
FUSION_INLINE auto strip_of(Int8Kind kind, Index columns) {
  if constexpr (kVectors > 1) {
    if (columns <= kVectors / 2 * kLanes) return strip_of<kVnni, kVectors / 2>(kind, columns);
  }
  if (kind == Int8Kind::dense) return &sum_rows<Int8Kind::dense, kVnni, kVectors>;
  return kind == Int8Kind::depthwise ? &sum_rows<Int8Kind::depthwise, kVnni, kVectors>
                                     : &sum_rows<Int8Kind::signed_depthwise, kVnni, kVectors>;
}

void copy_sums(const Int8Product& p, Index row, Index end, int32_t* sums) {
  for (; row < end; ++row, sums += kInt8PanelColumns) {
    const auto* given = reinterpret_cast<const uint32_t*>(p.starts[row]) + p.first_input;
#pragma omp simd
    for (Index j = 0; j < p.columns; ++j) sums[j] = given[j] + static_cast<uint32_t>(p.offsets[j]);
  }
}

enum class Addend { none, floats, bytes };

// One quad of columns. Its numbers are loaded once, and stay in registers while the rows go by.
template <Addend kAddend, bool kBytes, class Lanes>
struct QuadFinisher {
  FUSION_INLINE QuadFinisher(const Int8Epilogue& epilogue, Index first_column, Lanes inside)
      : e(epilogue), column(first_column), lanes(inside) {
    FUSION_EACH_OF_QUAD(v) {
      const Index at = column + v * kLanes;
      scales[v] = load(e.scales + at);
      bias[v] = load(e.bias + at);
      if constexpr (kAddend == Addend::bytes) addend_scales[v] = load(e.addend_scales + at);
      if constexpr (kBytes) factors[v] = load(e.factors + at);
    }
  }

  // The sums become values: scaled, and with the bias and the addend.
  FUSION_INLINE Quad values_of(const int32_t* sums, Index row) const {
    Quad x;
    FUSION_EACH_OF_QUAD(v) {
      x[v] = __builtin_convertvector(reinterpret_cast<const IntVec*>(sums + column)[v], Vec);
    }
    if (e.row_scales) {
      FUSION_EACH_OF_QUAD(v) x[v] *= e.row_scales[row];
    }
    FUSION_EACH_OF_QUAD(v) x[v] = x[v] * scales[v] + bias[v];
    if constexpr (kAddend == Addend::bytes) {
      const auto* addend = reinterpret_cast<const uint8_t*>(e.addend + row * e.addend_row);
      ByteVec spare;
      const uint8_t* bytes = lanes.whole(addend + column, spare);
      FUSION_EACH_OF_QUAD(v) x[v] += e.addend_code.steps(bytes + v * kLanes) * addend_scales[v];
    } else if constexpr (kAddend == Addend::floats) {
      const auto* addend = reinterpret_cast<const float*>(e.addend + row * e.addend_row);
      FUSION_EACH_OF_QUAD(v) x[v] += lanes.load(addend + column, v);
    }
    return x;
  }

  FUSION_INLINE void write(Quad x, Index row, FiniteCheck& check) const {
    std::byte* c = e.c + row * e.c_row;
    FUSION_EACH_OF_QUAD(v) x[v] = e.clamp(x[v]);
    if constexpr (kBytes) {
      check.see(x);
      FUSION_EACH_OF_QUAD(v) x[v] *= factors[v];
      lanes.store(reinterpret_cast<uint8_t*>(c) + column, e.code.from_steps(x));
    } else {
      FUSION_EACH_OF_QUAD(v) lanes.store(reinterpret_cast<float*>(c) + column, v, x[v]);
    }
  }

  const Int8Epilogue& e;
  Index column;
  Lanes lanes;
  Quad scales, bias, addend_scales, factors;
};

template <Addend kAddend, bool kBytes>
bool finish_rows(const Int8Epilogue& epilogue, int32_t* sums, Index first, Index rows,
                 Index columns) {
  const Int8Epilogue e = epilogue;  // a copy, which no store can change
  FiniteCheck check;
  const auto for_each = [&](const auto& body) __attribute__((always_inline)) {
    for_each_quad(columns, [&]<class Lanes>(Index column, Lanes lanes) {
      const QuadFinisher<kAddend, kBytes, Lanes> quad(e, column, lanes);
      for (Index i = 0; i < rows; ++i) body(quad, sums + i * kInt8PanelColumns, first + i);
    });
  };
  if (!e.activation) {
    for_each([&](const auto& quad, int32_t* line, Index row) {
      quad.write(quad.values_of(line, row), row, check);
    });
    return check.passed();
  }
  for_each([&](const auto& quad, int32_t* line, Index row) {
    *reinterpret_cast<Quad*>(line + quad.column) = quad.values_of(line, row);
  });
  epilogue.activation(sums, rows * kInt8PanelColumns);
  for_each([&](const auto& quad, int32_t* line, Index row) {
    quad.write(*reinterpret_cast<Quad*>(line + quad.column), row, check);
  });
  return check.passed();
}

template <bool kBytes>
auto finisher_of(const Int8Epilogue& e) {
  if (!e.addend) return &finish_rows<Addend::none, kBytes>;
  return e.addend_scales ? &finish_rows<Addend::bytes, kBytes>
                         : &finish_rows<Addend::floats, kBytes>;
}

// The rows are far apart in memory, where the CPU would not look for them.
FUSION_INLINE void prefetch_rows(const std::byte* first, Index stride, Index rows, bool of_bytes) {
  const Index bytes = kInt8PanelColumns * (of_bytes ? 1 : sizeof(float));
  for (Index i = 0; i < rows; ++i, first += stride) {
    for (Index at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(first + at, 0, 2);
  }
}

template <bool kVnni>
bool multiply_with(const Int8Product& p) {
  const Index tiles = ceil_div(p.rows, kInt8TileRows);
  // A lone tile waits for memory as it is, and the CPU's own prefetcher serves it better.
  Prefetch prefetch{reinterpret_cast<uintptr_t>(p.b), 0};
  if (tiles > 1) {
    const Index step = std::min(ceil_div(kInt8StripColumns * kInt8DepthUnit, tiles), kCacheLine);
    prefetch = {reinterpret_cast<uintptr_t>(p.upcoming), step};
  }
  const Int8Epilogue& e = p.epilogue;
  const auto finish = e.factors ? finisher_of<true>(e) : finisher_of<false>(e);
  alignas(kCacheLine) int32_t sums[kFinishedRows * kInt8PanelColumns];
  // What lies beside a narrow panel's sums is scaled by 0, and is never stored.
  if (p.columns < kInt8PanelColumns) {
    std::fill_n(sums, std::min(kFinishedRows, p.rows) * kInt8PanelColumns, 0);
  }
  bool finite = true;
  for (Index row = 0; row < p.rows; row += kFinishedRows) {
    const Index rows = std::min(kFinishedRows, p.rows - row);
    prefetch_rows(e.c + row * e.c_row, e.c_row, rows, e.factors);
    if (e.addend) prefetch_rows(e.addend + row * e.addend_row, e.addend_row, rows, e.addend_scales);
    if (p.kind == Int8Kind::given_sums) {
      copy_sums(p, row, row + rows, sums);
    } else {
      for (Index column = 0; column < p.columns; column += kInt8StripColumns) {
        strip_of<kVnni>(p.kind, p.columns - column)(p, row, row + rows, column, prefetch, sums);
      }
    }
    finite &= finish(e, sums, row, rows, p.columns);
  }
  return finite;
}

}  // namespace

bool uses_vnni() { return kLanes > 4 && has_vnni(); }

bool multiply(const Int8Product& product, bool vnni) {
  if constexpr (kLanes > 4) {
    if (vnni) return multiply_with<true>(product);
  }
  return multiply_with<false>(product);
}

Index int8_strip_width() { return kInt8StripColumns; }

}  // namespace fusion::FUSION_ISA
