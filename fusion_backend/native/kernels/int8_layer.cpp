// Rows of bytes times packed int8 weights. A convolution's rows are windows on its image.
#include <atomic>

#include "core/tasks.h"
#include "kernels/int8_product.h"
#include "kernels/round_rows.h"

namespace fusion::FUSION_ISA {
namespace {

// Calls visit(offset) for `count` positions on some axes of an operand, in row-major order.
template <class Visit>
void for_each_offset(const Operand& x, int first_axis, int end_axis, Index position, Index count,
                     const Visit& visit) {
  if (first_axis == end_axis) return visit(0);
  const Index length = x.shape[end_axis - 1], stride = x.strides[end_axis - 1];
  while (count > 0) {
    Index offset = 0, rest = position;
    for (int axis = end_axis - 1; axis > first_axis; --axis) {
      offset += rest % x.shape[axis] * x.strides[axis];
      rest /= x.shape[axis];
    }
    offset += rest * x.strides[first_axis];
    const Index run = std::min(count, length - position % length);
    for (Index i = 0; i < run; ++i) visit(offset + i * stride);
    position += run;
    count -= run;
  }
}

void expect_numbers(const char* role, const OptionalOperand& numbers, DType dtype, Index count) {
  if (!numbers) return;
  numbers->expect(role, dtype);
  numbers->expect_shape(role, {count});
  require(numbers->is_dense(0), "what a layer has for each column must be dense");
}

// Rejects all but floats with no scales, and bytes with scales.
ByteCode code_of(const char* role, const Operand& matrix, const OptionalOperand& scales, int zero) {
  matrix.expect_rank(role, 2);
  require(matrix.is_dense(1), "the rows of a destination and of an addend must be dense");
  if (!scales) {
    matrix.expect(role, DType::float32);
    return {};
  }
  const Quantization quantization{1, zero};
  quantization.check(matrix.dtype);
  return {quantization, matrix.dtype};
}

class Int8LayerStep final : public Step {
 public:
  Int8LayerStep(const Operand& source, int row_rank, const Int8Layer& layer, const Operand& out,
                int threads)
      : Step(source.dtype == DType::int32
                 ? kernel_name("int8_epilogue")
                 : kernel_name("int8_layer") + (uses_vnni() ? "_vnni" : ""),
             threads),
        source_(reads(source)),
        row_rank_(row_rank),
        layer_(layer),
        out_(writes(out)),
        code_(code_of("the destination", out, layer.factors, layer.zero_point)),
        activation_(layer.activation) {
    source.dtype == DType::int32 ? take_sums() : take_source();
    take_layer();

    // A block of rows stays in the second-level cache while the panels go by.
    const Index rows = out.shape[0],
                most = std::clamp<Index>(kCachedBytes / std::max<Index>(depth_, 1), 96, 192);
    Index blocks = ceil_div(rows, most);
    // A narrow layer has too few panels to keep the threads busy.
    if (blocks > 1 || panel_count() < 4 * threads) blocks = round_up(blocks, threads);
    blocks_ = Pieces(rows, kInt8TileRows, blocks);
    pitch_ = is_staged_ ? round_up(std::ssize(runs_) * run_depth_, kCacheLine) : 0;
    lists_bytes_ = round_up(blocks_.largest() * (sizeof(void*) + sizeof(float)), kCacheLine);
    reserve_scratch(kCacheLine + lists_bytes_ + count_of({blocks_.largest(), pitch_}));
  }

  void run(const Frame& frame) const override {
    for (int thread = 0; thread < threads_; ++thread) *thread_scratch<Index>(frame, thread) = -1;
    std::atomic<bool> finite = true;
    const Index panels = panel_count();
    for_each_task(threads_, blocks_.count() * panels, [&](Index task, int thread) {
      if (!run_task(frame, task / panels, task % panels, thread)) finite = false;
    });
    if (!finite) throw NotFinite{};
  }

 private:
  static constexpr Index kCachedBytes = 256 << 10;

  Index panel_count() const { return ceil_div(out_.shape[1], kInt8PanelColumns); }
  bool rounds_rows() const { return source_.dtype == DType::float32; }

  void take_sums() {
    source_.expect_shape("the sums", out_.shape);
    require(row_rank_ == 1 && source_.is_dense(1), "the sums must be dense rows");
    expect_numbers("the rows' scales", reads(layer_.source_factors), DType::float32, out_.shape[0]);
    kind_ = Int8Kind::given_sums;
    run_depth_ = depth_ = 0;
    is_staged_ = false;
  }

  void take_source() {
    const int last = source_.rank() - 1;
    require(row_rank_ >= 1 && row_rank_ <= last, "the source needs axes of rows, and one of runs");
    require(source_.is_dense(last), "the source's runs must be dense");
    const auto count = [&](int first, int end) {
      return count_of(Dims(source_.shape.begin() + first, source_.shape.begin() + end));
    };
    require(count(0, row_rank_) == out_.shape[0], "the source and the destination differ in rows");
    const Index runs = count(row_rank_, last);
    run_depth_ = round_up(source_.shape[last], kInt8DepthUnit);
    depth_ = count_of({runs, layer_.is_depthwise ? Index{sizeof(int32_t)} : run_depth_});
    require(depth_ > 0 && (depth_ <= kMaxInt8Depth || layer_.groups.outputs != 0),
            "an int8 layer has no inputs, or too many");
    for_each_offset(source_, row_rank_, last, 0, runs, [&](Index at) { runs_.push_back(at); });

    if (!rounds_rows()) Quantization{}.check(source_.dtype);
    require(!rounds_rows() || runs == 1, "a row of floats is one run");
    require(rounds_rows() || !layer_.source_factors, "only a source of floats has factors");
    expect_numbers("the source's factors", reads(layer_.source_factors), DType::float32,
                   source_.shape[last]);
    is_staged_ = source_.dtype != DType::uint8 || source_.shape[last] != run_depth_;
    read_runs_ = is_staged_ ? Dims{0} : runs_;
    read_depth_ = is_staged_ ? depth_ : run_depth_;
    if (layer_.groups.outputs != 0) return take_groups();
    if (!layer_.is_depthwise) return;
    require(!rounds_rows() && source_.shape[last] == panel_count() * kInt8PanelColumns,
            "a run of a depthwise layer has a byte for each column of its panels");
    kind_ = source_.dtype == DType::int8 ? Int8Kind::signed_depthwise : Int8Kind::depthwise;
    is_staged_ = false;
    read_runs_ = runs_;
  }

  void take_groups() {
    const auto [inputs, outputs] = layer_.groups;
    require(0 < inputs && inputs <= run_depth_ && outputs > 0 && !layer_.is_depthwise,
            "the groups do not fit the layer");
    layer_.panels.expect_rank("the panels", 2);
    read_depth_ = layer_.panels.shape[1] / (kInt8PanelColumns * std::ssize(runs_));
    require(read_depth_ > 0 && read_depth_ % kInt8DepthUnit == 0 &&
                first_input(panel_count() - 1) + read_depth_ <= run_depth_,
            "a panel must read whole units, inside each run");
    depth_ = read_depth_ * std::ssize(runs_);
    require(depth_ <= kMaxInt8Depth, "an int8 layer has too many inputs");
    read_runs_ = runs_;
    for (Index run = 0; is_staged_ && run < std::ssize(runs_); ++run) {
      read_runs_[run] = run * run_depth_;
    }
  }

  Index first_input(Index panel) const {
    const auto [inputs, outputs] = layer_.groups;
    const Index column = panel * kInt8PanelColumns;
    if (kind_ != Int8Kind::dense) return column;
    return outputs > 0 ? count_of({std::max<Index>(column, 0) / outputs, inputs}) : 0;
  }

  void take_layer() {
    reads(layer_.panels).expect("the panels", DType::int8);
    layer_.panels.expect_shape("the panels", {panel_count(), depth_ * kInt8PanelColumns});
    require(layer_.panels.is_dense(1), "a panel must be dense");
    const Index columns = panel_count() * kInt8PanelColumns;
    expect_numbers("the offsets", reads(layer_.offsets), DType::int32, columns);
    for (const OptionalOperand& numbers :
         {OptionalOperand(layer_.scales), {layer_.bias}, layer_.addend_scales, layer_.factors}) {
      expect_numbers("a number for each column", reads(numbers), DType::float32, columns);
    }
    if (const OptionalOperand addend = reads(layer_.addend)) {
      addend_code_ = code_of("the addend", *addend, layer_.addend_scales, layer_.addend_zero_point);
      addend->expect_shape("the addend", out_.shape);
    }
  }

  // A thread's scratch says which block it holds. Then come where its rows start, their scales,
  // and the rows themselves if they are staged.
  struct Block {
    const uint8_t** starts;
    float* scales;
    uint8_t* staged;
  };

  bool run_task(const Frame& frame, Index index, Index panel, int thread) const {
    std::byte* lists = thread_scratch(frame, thread) + kCacheLine;
    const auto starts = reinterpret_cast<const uint8_t**>(lists);
    const Block block{starts, reinterpret_cast<float*>(starts + blocks_.largest()),
                      reinterpret_cast<uint8_t*>(lists + lists_bytes_)};
    const bool is_held = std::exchange(*thread_scratch<Index>(frame, thread), index) == index;
    const bool finite = is_held || find_rows(frame, index, block);

    const Index column = panel * kInt8PanelColumns;
    const auto weights = [&](Index at) {
      return frame.data<int8_t>(layer_.panels) + at % panel_count() * layer_.panels.strides[0];
    };
    const Int8Product product{
        .kind = kind_,
        .first_input = first_input(panel),
        .rows = blocks_.size(index),
        .columns = std::min(kInt8PanelColumns, out_.shape[1] - column),
        .starts = starts,
        .run_offsets = read_runs_.data(),
        .run_count = std::ssize(read_runs_),
        .run_depth = read_depth_,
        .b = weights(panel),
        .offsets = frame.data<int32_t>(layer_.offsets) + column,
        .upcoming = weights(panel + 1),
        .epilogue = epilogue(frame, blocks_.begin(index), column, block.scales),
    };
    return multiply(product, vnni_) && finite;
  }

  Int8Epilogue epilogue(const Frame& frame, Index row, Index column, const float* scales) const {
    const auto numbers = [&](const OptionalOperand& x) {
      return x ? frame.data<float>(*x) + column : nullptr;
    };
    const auto row_bytes = [](const Operand& x) { return x.strides[0] * size_of(x.dtype); };
    const auto corner = [&](const Operand& x) {
      return frame.data(x) + row * row_bytes(x) + column * size_of(x.dtype);
    };
    const OptionalOperand& addend = layer_.addend;
    const bool has_given_scales = kind_ == Int8Kind::given_sums && layer_.source_factors;
    if (has_given_scales) scales = frame.data<float>(layer_.source_factors) + row;
    return {
        .scales = frame.data<float>(layer_.scales) + column,
        .bias = frame.data<float>(layer_.bias) + column,
        .row_scales = rounds_rows() || has_given_scales ? scales : nullptr,
        .addend = addend ? corner(*addend) : nullptr,
        .addend_row = addend ? row_bytes(*addend) : 0,
        .addend_scales = numbers(layer_.addend_scales),
        .addend_code = addend_code_,
        .activation = activation_,
        .clamp = {layer_.low, layer_.high},
        .factors = numbers(layer_.factors),
        .code = code_,
        .c = corner(out_),
        .c_row = row_bytes(out_),
    };
  }

  // What pads a staged run meets weights of 0, and so may be anything.
  bool find_rows(const Frame& frame, Index index, const Block& block) const {
    bool finite = true;
    const Index item = size_of(source_.dtype);
    Index row = 0;
    for_each_offset(
        source_, 0, row_rank_, blocks_.begin(index), blocks_.size(index), [&](Index at) {
          uint8_t* staged = block.staged + row * pitch_;
          block.starts[row] = is_staged_ ? staged : frame.data<uint8_t>(source_) + at * item;
          if (rounds_rows()) {
            finite &=
                round_row(frame.data<float>(source_) + at, frame.data<float>(layer_.source_factors),
                          staged, source_.shape.back(), block.scales[row]);
          } else if (is_staged_) {
            copy_row(frame.data<uint8_t>(source_) + at, staged);
          }
          ++row;
        });
    return finite;
  }

  void copy_row(const uint8_t* from, uint8_t* to) const {
    const uint8_t flip = source_.dtype == DType::int8 ? 0x80 : 0;
    const Index count = source_.shape.back();
    for (const Index run : runs_) {
#pragma omp simd
      for (Index i = 0; i < count; ++i) to[i] = from[run + i] ^ flip;
      to += run_depth_;
    }
  }

  const bool vnni_ = uses_vnni();
  Operand source_;
  int row_rank_;
  Int8Layer layer_;
  Operand out_;
  ByteCode code_, addend_code_;
  Activation activation_;
  Int8Kind kind_ = Int8Kind::dense;
  Dims runs_;  // where each starts, from the start of its row
  // The same for what a panel reads of the row, where it is staged or where it lies.
  Dims read_runs_;
  Index read_depth_ = 0;
  Index run_depth_, depth_, pitch_, lists_bytes_;
  bool is_staged_;
  Pieces blocks_;
};

}  // namespace

StepPtr int8_layer(const Operand& source, int row_rank, const Int8Layer& layer, const Operand& out,
                   int threads) {
  return std::make_unique<Int8LayerStep>(source, row_rank, layer, out, threads);
}

}  // namespace fusion::FUSION_ISA
