// What the executor runs. A step is immutable: all that a call changes lies in its frame.
#pragma once

#include <memory>
#include <optional>
#include <variant>

#include "core/operand.h"

namespace fusion {

using Number = std::variant<int64_t, double>;

inline float as_float(const Number& number) {
  return std::visit([](auto given) { return static_cast<float>(given); }, number);
}

// What a step keeps from call to call, but cannot share between calls that run at once.
struct StepState {
  virtual ~StepState() = default;
};

// The memory of one call.
struct Frame {
  std::byte* const* slots;
  std::byte* scratch;  // aligned to a cache line; holds nothing from one step to the next
  StepState* state;    // that of the step which is running

  template <class T = std::byte>
  T* data(const Operand& operand) const {
    return reinterpret_cast<T*>(slots[operand.slot] + operand.offset * size_of(operand.dtype));
  }
  template <class T = std::byte>
  T* data(const std::optional<Operand>& operand) const {
    return operand ? data<T>(*operand) : nullptr;
  }
};

// Thrown by a step, and raised in Python as IdError.
struct BadId {
  int source;
  int slot;
  Index element;
  Number value;
};

// Thrown by a step that has quantized a NaN or an infinity, and raised as NotFiniteError.
struct NotFinite {};

class Step {
 public:
  virtual ~Step() = default;
  // Runs without the GIL. It may throw, but not from inside a parallel region.
  virtual void run(const Frame& frame) const = 0;
  virtual std::unique_ptr<StepState> make_state() const { return nullptr; }
  // The size of the OpenMP team that it starts itself, as oneDNN does.
  virtual int openmp_threads() const { return 1; }

  const std::string& kernel() const { return kernel_; }
  const std::vector<Operand>& read_windows() const { return reads_; }
  const std::vector<Operand>& written_windows() const { return writes_; }
  Index scratch_bytes() const { return shared_scratch_ + threads_ * thread_scratch_; }

 protected:
  Step(std::string kernel, int threads);

  // A step declares every window that it touches, and the plan holds them inside their slots.
  Operand reads(const Operand& operand);
  std::optional<Operand> reads(const std::optional<Operand>& operand);
  Operand writes(const Operand& operand);

  // The shared part starts at frame.scratch. Each part is aligned to a cache line.
  void reserve_scratch(Index bytes_per_thread, Index shared_bytes = 0);
  template <class T = std::byte>
  T* thread_scratch(const Frame& frame, int thread) const {
    return reinterpret_cast<T*>(frame.scratch + shared_scratch_ + thread * thread_scratch_);
  }

  const int threads_;

 private:
  std::string kernel_;
  std::vector<Operand> reads_, writes_;
  Index shared_scratch_ = 0, thread_scratch_ = 0;
};

using StepPtr = std::unique_ptr<Step>;

}  // namespace fusion
