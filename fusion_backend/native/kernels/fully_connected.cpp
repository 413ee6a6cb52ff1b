// Rows times weights that were packed ahead of time into panels of a few columns.
#include "core/tasks.h"
#include "kernels/matrix_kernels.h"
#include "kernels/paired.h"
#include "kernels/product.h"
#include "kernels/summation.h"

namespace fusion::FUSION_ISA {
namespace {

bool is_low(const Operand& x) { return x.dtype == DType::bfloat16; }

// With few rows, the threads could not share the work of preparing them.
bool is_paired(const Operand& source, const std::optional<Pairing>& pairing) {
  return pairing && source.shape[0] >= 16 * kPairedRows;
}

const char* variant(const Operand& source, const std::optional<Pairing>& pairing) {
  return is_low(source) ? "_bf16" : is_paired(source, pairing) ? "_paired" : "";
}

class FullyConnected final : public Step {
 public:
  FullyConnected(const Operand& source, const Operand& panels, const OptionalOperand& bias,
                 const OptionalOperand& addend, Clamp clamp, Activation activation,
                 const std::optional<Pairing>& pairing, const Operand& out, int threads)
      : Step(kernel_name("fully_connected") + variant(source, pairing), threads),
        source_(reads(source)),
        panels_(reads(panels)),
        bias_(reads(bias)),
        addend_(reads(addend)),
        out_(writes(out)),
        clamp_(clamp),
        activation_(activation),
        pairing_(is_paired(source, pairing) ? pairing : std::nullopt),
        blocks_(cached_row_blocks(out.shape[0], panels.shape[1])) {
    if (pairing) reads(pairing->summaries);  // a plan keeps what is read at any of its sizes
    pairing_ ? plan_paired() : plan_plain();
  }

  void run(const Frame& frame) const override {
    for (int thread = 0; pairing_ && thread < threads_; ++thread) held_block(frame, thread) = -1;
    const Index panel_count = panels_.shape[0], depth = panels_.shape[1];
    for_each_task(threads_, blocks_.count() * panel_count, [&](Index task, int thread) {
      const Index block = task / panel_count, panel = task % panel_count;
      if (pairing_) return run_paired(frame, block, panel, thread);
      Index first = 0;
      do {
        const Index count = std::min(pass_depth_, depth - first);
        multiply(pass(frame, block, panel, first, count));
        first += count;
      } while (first < depth);
    });
  }

 private:
  static constexpr Index kTasksPerThread = 4, kStreamedRows = 96, kPairedBlock = 144;
  // The weights of one pass, which share the second-level cache with a block of rows.
  static constexpr Index kPassFloats = 32 * 1024;

  void plan_plain() {
    // Between passes the sums lie in the destination, where they must not be rounded.
    const Index rows = out_.shape[0], depth = panels_.shape[1];
    const Index passes = ceil_div(count_of({depth, panels_.shape[2]}), kPassFloats);
    pass_depth_ = is_low(out_) ? depth : ceil_div(depth, std::max<Index>(passes, 1));
    streams_rows_ = rows > kStreamedRows * 8 * threads_ && panels_.count() <= 4 * kPassFloats &&
                    source_.is_dense(1);
    if (streams_rows_) blocks_ = row_blocks(rows, ceil_div(rows, kStreamedRows));
    // A narrow layer has too few panels to keep the threads busy.
    const Index panel_count = std::max<Index>(panels_.shape[0], 1);
    const Index wanted = threads_ > 1 ? ceil_div(kTasksPerThread * threads_, panel_count) : 1;
    if (blocks_.count() < wanted) blocks_ = row_blocks(rows, wanted);
  }

  // Each thread that works on a block prepares its rows, so each should have blocks of its own.
  void plan_paired() {
    const Index rows = out_.shape[0], spans = pairing_->summaries.shape[1];
    const Index unit = rows >= threads_ * kPairedBlock / 3 ? threads_ : 1;
    blocks_ = Pieces(rows, kPairedRows, round_up(ceil_div(rows, kPairedBlock), unit));
    reserve_scratch(kCacheLine +
                    count_of({spans, blocks_.largest() / kPairedRows, sizeof(PairedRows)}));
  }

  // A thread's scratch says which block it holds. Then come the tiles of each span.
  Index& held_block(const Frame& frame, int thread) const {
    return *thread_scratch<Index>(frame, thread);
  }

  void run_paired(const Frame& frame, Index block, Index panel, int thread) const {
    const auto& [summaries, typical_weight] = *pairing_;
    const bool is_held = std::exchange(held_block(frame, thread), block) == block;
    const Index spans = summaries.shape[1], depth = panels_.shape[1];
    const auto* columns = reinterpret_cast<const ColumnSummary*>(frame.data(summaries)) +
                          panel * panels_.shape[2] * spans;
    auto* tiles = reinterpret_cast<PairedRows*>(thread_scratch(frame, thread) + kCacheLine);
    for (Index span = 0; span < spans; ++span, tiles += blocks_.largest() / kPairedRows) {
      const Index first = span * kPairedSpan;
      const Product product =
          pass(frame, block, panel, first, std::min(kPairedSpan, depth - first));
      if (!is_held) pair_rows(product, typical_weight, tiles);
      multiply_paired(product, typical_weight, tiles, columns + span, spans);
    }
  }

  // What adds `count` rows of a panel, from `first`, to a block of the destination.
  Product pass(const Frame& frame, Index block, Index panel, Index first, Index count) const {
    const Index width = panels_.shape[2], row = blocks_.begin(block), column = panel * width;
    const bool is_last = first + count == panels_.shape[1];
    const auto weights = [&](Index index, Index depth) {
      return frame.data<float>(panels_) + index * panels_.strides[0] + depth * panels_.strides[1];
    };
    const auto corner = [&]<class T>(const Operand* x, T) {
      const bool has_type = x && size_of(x->dtype) == sizeof(T);
      return has_type ? frame.data<T>(*x) + row * x->strides[0] + column : nullptr;
    };
    const Operand* addend = first > 0 ? &out_ : addend_ ? &*addend_ : nullptr;
    const Index a_row = source_.strides[0] / (is_low(source_) ? 2 : 1);
    const Index a_step = is_low(source_) ? 1 : source_.strides[1];
    Product product{
        .rows = blocks_.size(block),
        .columns = std::min(width, out_.shape[1] - column),
        .depth = count,
        .a = reinterpret_cast<float*>(frame.data(source_)) + row * a_row + first * a_step,
        .a_row = a_row,
        .a_step = a_step,
        .b = weights(panel, first),
        .b_step = panels_.strides[1],
        .c = corner(&out_, float{}),
        .c_row = out_.strides[0],
        .bias = bias_ && first == 0 ? frame.data<float>(bias_) + column : nullptr,
        .addend = corner(addend, float{}),
        .addend_row = addend ? addend->strides[0] : 0,
        .clamp = is_last ? clamp_ : Clamp{},
        .activation = is_last && activation_ ? &activation_ : nullptr,
        .of_bfloat16 = is_low(source_),
        .low_addend = corner(addend, BFloat16{}),
        .low_c = corner(&out_, BFloat16{}),
        .upcoming = is_last ? weights(panel + 1 < panels_.shape[0] ? panel + 1 : 0, 0)
                            : weights(panel, first + count),
        .upcoming_count = count * width,
    };
    if (streams_rows_) {
      const Index floats = product.rows * product.a_row;
      product.upcoming_count = ceil_div(floats, panels_.shape[0]);
      product.upcoming = product.a + floats + panel * product.upcoming_count;
    }
    return product;
  }

  Operand source_, panels_;
  OptionalOperand bias_, addend_;
  Operand out_;
  Clamp clamp_;
  Activation activation_;
  std::optional<Pairing> pairing_;
  Pieces blocks_;
  Index pass_depth_ = 0;
  // Many rows and few weights: then it is the rows that come from afar, and are fetched ahead.
  bool streams_rows_ = false;
};

// A model's last layer often has an output or two, which would fill few of a vector's lanes. Here
// vectors run along the inputs instead.
class DotProducts final : public Step {
 public:
  static bool pays(const Operand& source, Index columns) {
    return 0 < columns && columns <= kLanes / 4 && source.is_dense(1) &&
           source.shape[1] >= columns * kLanes && source.shape[0] >= kFewestRows * columns;
  }

  DotProducts(const Operand& source, const Operand& panels, const OptionalOperand& bias,
              const OptionalOperand& addend, Clamp clamp, const Operand& out, int threads)
      : Step(kernel_name("dot_products"), threads),
        source_(reads(source)),
        panel_(reads(panels)),
        bias_(reads(bias)),
        addend_(reads(addend)),
        out_(writes(out)),
        clamp_(clamp),
        blocks_(out.shape[0], kFewestRows, threads) {
    reserve_scratch(count_of({out.shape[1], source.shape[1], sizeof(float)}));
  }

  void run(const Frame& frame) const override {
    for_each_task(threads_, blocks_.count(), [&](Index block, int thread) {
      run_block(frame, block, thread_scratch<float>(frame, thread));
    });
  }

 private:
  // For each output. Fewer would not repay gathering its weights from the panel.
  static constexpr Index kFewestRows = 8;

  void run_block(const Frame& frame, Index block, float* weights) const {
    const Index depth = source_.shape[1], columns = out_.shape[1];
    const float *bias = frame.data<float>(bias_), *addend = frame.data<float>(addend_);
    copy_tile({frame.data<float>(panel_), 1, panel_.strides[1]}, {weights, depth, 1}, columns,
              depth, sizeof(float));
    for (Index row = blocks_.begin(block), end = blocks_.begin(block + 1); row < end; ++row) {
      const float* x = frame.data<float>(source_) + row * source_.strides[0];
      for (Index j = 0; j < columns; ++j) {
        const float* w = weights + j * depth;
        const auto term = [=](Index i, auto lanes) {
          return lanes.load(x + i) * lanes.load(w + i);
        };
        float sum = sum_vectors(depth, term) + (bias ? bias[j] : 0);
        if (addend) sum += addend[row * addend_->strides[0] + j];
        frame.data<float>(out_)[row * out_.strides[0] + j] = clamp_(splat(sum))[0];
      }
    }
  }

  Operand source_, panel_;
  OptionalOperand bias_, addend_;
  Operand out_;
  Clamp clamp_;
  Pieces blocks_;
};

}  // namespace

StepPtr fully_connected(const Operand& source, const Operand& panels, const OptionalOperand& bias,
                        const OptionalOperand& addend, float low, float high, const Operand& out,
                        int threads, const std::optional<Instruction>& activation,
                        const std::optional<Pairing>& pairing) {
  const bool of_bfloat16 = is_low(source);
  const auto dtype_of = [&](const Operand& x) {
    return of_bfloat16 && is_low(x) ? x.dtype : DType::float32;
  };
  source.expect("the source", dtype_of(source), 2);
  panels.expect("the panels", DType::float32, 3);
  out.expect("the destination", dtype_of(out), 2);
  if (of_bfloat16) {
    require(kHasBFloat16 && has_bfloat16(), "this CPU has no instructions for bfloat16");
    require(source.is_dense(1) && source.shape[1] % 2 == 0 &&
                (source.shape[0] <= 1 || source.strides[0] % 2 == 0),
            "the rows of a bfloat16 source must be dense, and lie at whole pairs");
  }
  const Index columns = out.shape[1], width = panels.shape[2];
  const Index depth = source.shape[1] / (of_bfloat16 ? 2 : 1);
  require(width > 0 && width % kLanes == 0 && panels.is_dense(2),
          "a panel's row must be dense, and a whole number of vectors");
  panels.expect_shape("the panels", {ceil_div(columns, width), depth, width});
  out.expect_shape("the destination", {source.shape[0], columns});
  require(out.is_dense(1), "the destination's rows must be dense");
  if (bias) {
    bias->expect("the bias", DType::float32);
    bias->expect_shape("the bias", {columns});
    require(bias->is_dense(0), "the bias must be dense");
  }
  if (addend) {
    addend->expect("the addend", dtype_of(*addend));
    addend->expect_shape("the addend", out.shape);
    require(addend->is_dense(1), "the addend's rows must be dense");
  }
  if (pairing) {
    const Operand& summaries = pairing->summaries;
    const Index spans = ceil_div(depth, kPairedSpan);
    summaries.expect("the summaries", DType::float32);
    summaries.expect_shape("the summaries", {columns, spans, 3});
    require(summaries.is_dense(2) && (spans <= 1 || summaries.strides[1] == 3) &&
                (columns <= 1 || summaries.strides[0] == 3 * spans),
            "the summaries must be dense");
    require(!of_bfloat16 && source.is_dense(1) && depth > 0 && depth % kPairedUnit == 0,
            "a paired product takes dense rows of float32, of whole units");
  }
  const Clamp clamp{low, high};
  if (!activation && !of_bfloat16 && DotProducts::pays(source, columns)) {
    return std::make_unique<DotProducts>(source, panels, bias, addend, clamp, out, threads);
  }
  return std::make_unique<FullyConnected>(source, panels, bias, addend, clamp,
                                          Activation(activation), pairing, out, threads);
}

}  // namespace fusion::FUSION_ISA
