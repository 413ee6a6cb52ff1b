#include "kernels/evaluator.h"

#include <cstring>

#include "kernels/convert.h"
#include "kernels/kernels.h"

namespace fusion::FUSION_ISA {
namespace {

constexpr Index kBlock = 1024;
// The extra line keeps blocks from competing for the same sets of the cache.
constexpr Index kBlockBytes = kBlock * sizeof(uint64_t) + 5 * kCacheLine;
// Rows this long are worth a round of the formula each, if that saves packing them.
constexpr Index kLongRow = 128;

uint64_t bits_of(const Number& number, DType dtype) {
  return with_type(dtype, [&]<class T>(T) {
    const T value = std::visit([](auto given) { return convert<T>(given); }, number);
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    return bits;
  });
}

Operation choose_operation(const Formula& formula, const Instruction& instruction) {
  const int last = instruction.arguments.back();
  if (instruction.op == Op::pow && last >= formula.input_count()) {
    const Instruction& exponent = formula.instructions()[last - formula.input_count()];
    if (exponent.op == Op::constant) {
      if (Operation power = find_power(as_float(exponent.immediates[0]))) return power;
    }
  }
  return find_operation(instruction.op, formula.dtype_of(last), instruction.dtype);
}

// The cast from float32 that `instruction` takes back to float32, if it does that.
const Instruction* undone_cast(const Formula& formula, const Instruction& instruction) {
  const int source = instruction.arguments[0] - formula.input_count();
  if (instruction.op != Op::cast || instruction.dtype != DType::float32 || source < 0) {
    return nullptr;
  }
  const Instruction& first = formula.instructions()[source];
  const bool is_undone =
      first.op == Op::cast && formula.dtype_of(first.arguments[0]) == DType::float32;
  return is_undone ? &first : nullptr;
}

bool is_packed(const Tile& tile, Index rows, Index columns) {
  return (columns == 1 || tile.column_stride == 1) && (rows == 1 || tile.row_stride == columns);
}

Tile moved(Tile tile, Index row, Index column, Index element_size) {
  const Index offset = row * tile.row_stride + column * tile.column_stride;
  tile.data = static_cast<std::byte*>(tile.data) + offset * element_size;
  return tile;
}

}  // namespace

Evaluator::Evaluator(const Formula& formula) : input_count_(formula.input_count()) {
  int value = input_count_;
  for (const Instruction& instruction : formula.instructions()) {
    if (instruction.op == Op::constant) {
      constants_.push_back({value++, bits_of(instruction.immediates[0], instruction.dtype)});
      continue;
    }
    Call call{instruction.op, nullptr, value++, {}, {}, {}};
    std::copy(instruction.arguments.begin(), instruction.arguments.end(), call.arguments);
    if (call.op == Op::quantize || call.op == Op::dequantize) {
      const int bytes = call.op == Op::quantize ? call.result : call.arguments[0];
      call.code = {instruction.quantization(), formula.dtype_of(bytes)};
    } else {
      call.operation = choose_operation(formula, instruction);
    }
    std::transform(instruction.immediates.begin(), instruction.immediates.end(), call.immediates,
                   as_float);
    const Instruction* cast = undone_cast(formula, instruction);
    if (Operation rounding = cast ? find_rounding(cast->dtype) : nullptr) {
      call.operation = rounding;
      call.arguments[0] = cast->arguments[0];
    }
    calls_.push_back(call);
  }
  drop_unread_calls(formula.value_count());
  place_values(formula);
}

void Evaluator::drop_unread_calls(int value_count) {
  std::vector<bool> is_read(value_count);
  is_read.back() = true;
  for (const Call& call : calls_) {
    for (int argument : call.arguments) is_read[argument] = true;
  }
  std::erase_if(calls_, [&](const Call& call) { return !is_read[call.result]; });
}

// Inputs and constants keep their blocks. A result's block is free again after its last reader.
void Evaluator::place_values(const Formula& formula) {
  const auto new_block = [&] { return std::exchange(blocks_bytes_, blocks_bytes_ + kBlockBytes); };
  for (int value = 0; value < formula.value_count(); ++value) {
    values_.push_back({size_of(formula.dtype_of(value)), value < input_count_ ? new_block() : 0});
  }
  for (const Constant& constant : constants_) values_[constant.value].place = new_block();

  std::vector<int> last_reader(values_.size());
  for (const Call& call : calls_) {
    for (int argument : call.arguments) last_reader[argument] = call.result;
  }
  std::vector<int> holders;
  for (const Call& call : calls_) {
    const auto dead = std::find_if(holders.begin(), holders.end(),
                                   [&](int holder) { return last_reader[holder] < call.result; });
    values_[call.result].place = dead == holders.end() ? new_block() : values_[*dead].place;
    (dead == holders.end() ? holders.emplace_back() : *dead) = call.result;
  }
}

Index Evaluator::scratch_bytes() const { return blocks_bytes_ + values_.size() * sizeof(void*); }

bool Evaluator::Call::run(void* const* data, Index count) const {
  const void* const from[] = {data[arguments[0]], data[arguments[1]], data[arguments[2]]};
  if (op == Op::quantize) {
    return quantize_row(static_cast<const float*>(from[0]), nullptr, code,
                        static_cast<uint8_t*>(data[result]), count);
  }
  if (op == Op::dequantize) {
    dequantize_row(static_cast<const uint8_t*>(from[0]), code, static_cast<float*>(data[result]),
                   count);
  } else {
    operation(data[result], from, immediates, count);
  }
  return true;
}

bool Evaluator::run(const Tile* inputs, Tile out, Index rows, Index columns,
                    std::byte* scratch) const {
  if (rows == 0 || columns == 0) return true;
  const Index block_columns = std::min(columns, kBlock);
  Index block_rows = std::min(rows, kBlock / block_columns);
  if (columns >= kLongRow && block_rows > 1) {
    const auto needs_packing = [&](const Tile& tile) {
      return tile.column_stride == 1 && tile.row_stride != 0 && tile.row_stride != columns;
    };
    if (needs_packing(out) || std::any_of(inputs, inputs + input_count_, needs_packing)) {
      block_rows = 1;
    }
  }

  void** const data = reinterpret_cast<void**>(scratch + blocks_bytes_);
  for (size_t value = 0; value < values_.size(); ++value) {
    data[value] = scratch + values_[value].place;
  }
  for (Constant constant : constants_) {
    copy_tile({&constant.bits, 0, 0}, {data[constant.value], 0, 1}, 1, block_rows * block_columns,
              values_[constant.value].element_size);
  }
  const int result = static_cast<int>(values_.size()) - 1;
  const bool result_is_computed = !calls_.empty() && calls_.back().result == result;

  bool finite = true;
  for (Index row = 0; row < rows; row += block_rows) {
    const Index height = std::min(block_rows, rows - row);
    for (Index column = 0; column < columns; column += block_columns) {
      const Index width = std::min(block_columns, columns - column);
      for (int input = 0; input < input_count_; ++input) {
        const auto [element_size, place] = values_[input];
        const Tile tile = moved(inputs[input], row, column, element_size);
        if (is_packed(tile, height, width)) {
          data[input] = tile.data;
          continue;
        }
        data[input] = scratch + place;
        const bool same_as_before = column > 0 ? tile.column_stride == 0
                                               : row > 0 && tile.row_stride == 0 &&
                                                     (width == columns || tile.column_stride == 0);
        if (!same_as_before) copy_tile(tile, {data[input], width, 1}, height, width, element_size);
      }

      const auto [result_size, result_place] = values_[result];
      const Tile target = moved(out, row, column, result_size);
      const bool direct = result_is_computed && is_packed(target, height, width);
      if (result_is_computed) data[result] = direct ? target.data : scratch + result_place;
      for (const Call& call : calls_) finite &= call.run(data, height * width);
      if (!direct) copy_tile({data[result], width, 1}, target, height, width, result_size);
    }
  }
  return finite;
}

}  // namespace fusion::FUSION_ISA
