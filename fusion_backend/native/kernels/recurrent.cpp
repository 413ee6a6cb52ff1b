// One direction of a recurrent layer. Rows are independent, so a thread takes a block of them
// through all of time and waits for no other.
#include "kernels/recurrent.h"

#include "core/tasks.h"
#include "kernels/product.h"
#include "kernels/vector_math.h"

namespace fusion::FUSION_ISA {
namespace {

// A cell makes a row's next `hidden` from `x` and `h`, the projections of its input and its state.
// Each of those has `units` numbers for one gate after another.
template <bool kRelu>
struct Elman {
  static constexpr Index kGates = 1, kStates = 1;
  static void advance(Index units, const float* x, float* h, float* hidden, float*) {
    for_each_vector(units, [&](Index i, auto lanes) {
      const Vec sum = lanes.load(x + i) + lanes.load(h + i);
      lanes.store(hidden + i, kRelu ? relu(sum) : tanh(sum));
    });
  }
};

// Gates get a pass of their own, since the CPU overlaps short loop bodies better than long ones.
FUSION_INLINE void open_gates(Index count, const float* x, float* h) {
  for_each_vector(count, [&](Index i, auto lanes) {
    lanes.store(h + i, sigmoid(lanes.load(x + i) + lanes.load(h + i)));
  });
}

struct Gru {
  static constexpr Index kGates = 3, kStates = 1;
  static void advance(Index units, const float* x, float* h, float* hidden, float*) {
    open_gates(2 * units, x, h);
    for_each_vector(units, [&](Index i, auto lanes) {
      const Vec reset = lanes.load(h + i), update = lanes.load(h + units + i);
      const Vec next = tanh(lanes.load(x + 2 * units + i) + reset * lanes.load(h + 2 * units + i));
      lanes.store(hidden + i, (lanes.load(hidden + i) - next) * update + next);
    });
  }
};

struct Lstm {
  static constexpr Index kGates = 4, kStates = 2;
  // `hidden` may be `h`.
  static void advance(Index units, const float* x, float* h, float* hidden, float* cell) {
    open_gates(2 * units, x, h);
    open_gates(units, x + 3 * units, h + 3 * units);
    for_each_vector(units, [&](Index i, auto lanes) {
      const Vec input = lanes.load(h + i), forget = lanes.load(h + units + i);
      const Vec next = tanh(lanes.load(x + 2 * units + i) + lanes.load(h + 2 * units + i));
      lanes.store(cell + i, forget * lanes.load(cell + i) + input * next);
    });
    for_each_vector(units, [&](Index i, auto lanes) {
      lanes.store(hidden + i, lanes.load(h + 3 * units + i) * tanh(lanes.load(cell + i)));
    });
  }
};

struct Operands {
  Operand gates, panels, bias;
  OptionalOperand projection, lengths;
  std::vector<OperandPair> states;
  OptionalOperand out;
};

void expect_panels(const char* role, const Operand& panels, Index depth, Index columns) {
  panels.expect(role, DType::float32, 3);
  panels.expect_shape(role, {ceil_div(columns, kStripColumns), depth, kStripColumns});
  require(panels.is_dense(2), "a panel's row must be dense");
}

template <class Cell>
class Recurrent final : public Step {
 public:
  Recurrent(const Operands& operands, bool reverse, int threads)
      : Step(kernel_name("recurrent"), threads), at_(operands), reverse_(reverse) {
    check_and_declare();
    const Index rows = at_.gates.shape[0];
    const Index least =
        rows == 1 ? std::min(kLoneRowFloats * threads, kSharedFloats) : kSharedFloats;
    shares_panels_ = threads > 1 && rows <= kStripRows && at_.panels.count() >= least;
    const Index blocks = shares_panels_ ? 1 : round_up(ceil_div(rows, kBlockRows), threads);
    blocks_ = Pieces(rows, rows >= kStripRows * threads ? kStripRows : 1, blocks);
    projected_at_ = round_up(Cell::kGates * units_, kLanes);
    sums_row_ = projected_at_ + (at_.projection ? round_up(width_, kLanes) : 0);
    reserve_scratch(count_of({blocks_.largest(), sums_row_, sizeof(float)}));
  }

  void run(const Frame& frame) const override {
    if (at_.lengths) check_lengths(frame);
    if (shares_panels_) return run_block(frame, 0, 0);
    for_each_task(threads_, blocks_.count(),
                  [&](Index block, int thread) { run_block(frame, block, thread); });
  }

 private:
  static constexpr Index kBlockRows = 32;
  // A few rows take as long as their weights take to fetch. From this size on, it pays for the
  // threads to meet at each step, so that each holds a part of the weights in its own cache.
  static constexpr Index kSharedFloats = 128 * 1024;
  // For each thread. It pays sooner for one row, as the others would have nothing to do.
  static constexpr Index kLoneRowFloats = 24 * 1024;

  void check_and_declare() {
    reads(at_.gates).expect("the gates", DType::float32, 3);
    require(std::ssize(at_.states) == Cell::kStates, "the cell has another number of states");
    const Index rows = at_.gates.shape[0];
    for (const auto& [first, last] : at_.states) {
      reads(first).expect("a first state", DType::float32, 2);
      writes(last).expect("a last state", DType::float32, 2);
      last.expect_shape("a last state", {rows, first.shape[1]});
      first.expect_shape("a first state", last.shape);
      require(last.is_dense(1), "a last state's rows must be dense");
    }
    width_ = at_.states.front().first.shape[1];
    units_ = at_.states.back().first.shape[1];
    const Index columns = Cell::kGates * units_, steps = at_.gates.shape[1];
    at_.gates.expect_shape("the gates", {rows, steps, columns});
    expect_panels("the panels", reads(at_.panels), width_, columns);
    reads(at_.bias).expect("the bias", DType::float32);
    at_.bias.expect_shape("the bias", {columns});
    require(at_.gates.is_dense(2) && at_.bias.is_dense(0), "the gates and the bias must be dense");
    require(at_.projection ? Cell::kStates == 2 : width_ == units_,
            "only an LSTM has a projection, and without one its states have one size");
    if (at_.projection) expect_panels("the projection", reads(*at_.projection), units_, width_);
    if (at_.lengths) {
      reads(*at_.lengths).expect("the lengths", DType::int64);
      at_.lengths->expect_shape("the lengths", {rows});
    }
    if (at_.out) {
      writes(*at_.out).expect("out", DType::float32);
      at_.out->expect_shape("out", {rows, steps, width_});
      require(at_.out->is_dense(2), "the rows of out must be dense");
    }
  }

  void check_lengths(const Frame& frame) const {
    const Operand& lengths = *at_.lengths;
    for (Index row = 0; row < lengths.shape[0]; ++row) {
      const Index position = row * lengths.strides[0];
      const Index length = frame.data<int64_t>(lengths)[position];
      if (length < 1 || length > at_.gates.shape[1]) {
        throw BadId{0, lengths.slot, lengths.offset + position, length};
      }
    }
  }

  static float* row_of(const Frame& frame, const Operand& operand, Index row, Index step = 0) {
    return frame.data<float>(operand) + row * operand.strides[0] + step * operand.strides[1];
  }

  void run_block(const Frame& frame, Index block, int thread) const {
    const Index begin = blocks_.begin(block), end = blocks_.begin(block + 1);
    for (const auto& [first, last] : at_.states) {
      copy_tile({row_of(frame, first, begin), first.strides[0], first.strides[1]},
                {row_of(frame, last, begin), last.strides[0], 1}, end - begin, last.shape[1],
                sizeof(float));
    }
    const Index steps = at_.gates.shape[1];
    for (Index i = 0; i < steps; ++i) {
      run_step(frame, begin, end, reverse_ ? steps - 1 - i : i,
               thread_scratch<float>(frame, thread));
    }
  }

  void run_step(const Frame& frame, Index begin, Index end, Index step, float* sums) const {
    const int64_t* lengths = frame.data<int64_t>(at_.lengths);
    const auto is_live = [&](Index row) {
      return !lengths || step < lengths[row * at_.lengths->strides[0]];
    };
    for (Index row = begin; lengths && at_.out && row < end; ++row) {
      if (!is_live(row)) std::fill_n(row_of(frame, *at_.out, row, step), width_, 0.f);
    }
    while (begin < end && !is_live(begin)) ++begin;
    while (begin < end && !is_live(end - 1)) --end;
    if (begin == end) return;

    const Operand &hidden = at_.states.front().second, &cell = at_.states.back().second;
    multiply_panels(frame, at_.panels, row_of(frame, hidden, begin), hidden.strides[0], end - begin,
                    Cell::kGates * units_, frame.data<float>(at_.bias), sums, step % 2);
    for (Index row = begin; row < end; ++row) {
      if (!is_live(row)) continue;
      float* own = sums + (row - begin) * sums_row_;
      Cell::advance(units_, row_of(frame, at_.gates, row, step), own,
                    at_.projection ? own : row_of(frame, hidden, row), row_of(frame, cell, row));
    }
    float* projected = sums + projected_at_;
    if (at_.projection) {
      multiply_panels(frame, *at_.projection, sums, sums_row_, end - begin, width_, nullptr,
                      projected, step % 2);
    }
    for (Index row = begin; row < end; ++row) {
      if (!is_live(row)) continue;
      float* state = row_of(frame, hidden, row);
      if (at_.projection) std::copy_n(projected + (row - begin) * sums_row_, width_, state);
      if (at_.out) std::copy_n(state, width_, row_of(frame, *at_.out, row, step));
    }
  }

  // Every other step goes `backwards`, and so starts on the panels that are still in the cache.
  void multiply_panels(const Frame& frame, const Operand& panels, const float* source,
                       Index source_row, Index rows, Index columns, const float* bias, float* sums,
                       bool backwards) const {
    const auto multiply_some = [&](Index begin, Index end, int) {
      for (Index i = begin; i < end; ++i) {
        const Index panel = backwards ? begin + end - 1 - i : i, column = panel * kStripColumns;
        multiply({.rows = rows,
                  .columns = std::min(kStripColumns, columns - column),
                  .depth = panels.shape[1],
                  .a = source,
                  .a_row = source_row,
                  .a_step = 1,
                  .b = row_of(frame, panels, panel),
                  .b_step = panels.strides[1],
                  .c = sums + column,
                  .c_row = sums_row_,
                  .bias = bias ? bias + column : nullptr});
      }
    };
    if (shares_panels_) return parallel_for(threads_, panels.shape[0], multiply_some);
    multiply_some(0, panels.shape[0], 0);
  }

  Operands at_;
  bool reverse_, shares_panels_;
  Index width_, units_;  // of the hidden state, and of a gate. They differ under a projection
  Index sums_row_, projected_at_;
  Pieces blocks_;
};

}  // namespace

StepPtr recurrent(const std::string& cell, const Operand& gates, const Operand& panels,
                  const Operand& bias, const OptionalOperand& projection,
                  const OptionalOperand& lengths, bool reverse,
                  const std::vector<OperandPair>& states, const OptionalOperand& out, int threads) {
  const Operands operands{gates, panels, bias, projection, lengths, states, out};
  if (cell == "lstm") return std::make_unique<Recurrent<Lstm>>(operands, reverse, threads);
  if (cell == "gru") return std::make_unique<Recurrent<Gru>>(operands, reverse, threads);
  if (cell == "tanh") return std::make_unique<Recurrent<Elman<false>>>(operands, reverse, threads);
  if (cell == "relu") return std::make_unique<Recurrent<Elman<true>>>(operands, reverse, threads);
  reject("there is no cell '" + cell + "'");
}

}  // namespace fusion::FUSION_ISA
