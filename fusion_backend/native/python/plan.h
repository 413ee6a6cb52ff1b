// The executor: a list of steps, and where each of their slots lives.
#pragma once

#include "core/arena.h"
#include "core/guards.h"
#include "python/bindings.h"
#include "python/tensors.h"

namespace fusion {

// The inputs of a call, in an object that earlier calls have grown to size.
class BorrowedInputs : public Pool<Inputs>::Loan {
 public:
  BorrowedInputs();
  ~BorrowedInputs() { (*this)->clear(); }
};

class Plan {
 public:
  using Ports = std::vector<std::tuple<int, DType, Dims>>;
  using Constant = std::shared_ptr<const HeldBuffer>;
  using Constants = std::map<int, Constant>;
  struct Parts {
    std::vector<std::shared_ptr<const Step>> steps;
    Ports inputs, outputs;
    Constants constants;
    Places places;
  };

  // With `openmp_threads` above 1, or a step that needs OpenMP, all steps run on its threads.
  Plan(Parts parts, nb::handle arenas, Index guard_bytes, int openmp_threads = 1);
  Plan(const Plan&) = delete;

  // That of the inputs which it takes.
  const Dims& signature() const { return signature_; }
  // Raises an error that names the cause, unless the tensors are plain and have that signature.
  void read_matching(Inputs& inputs, nb::handle tensors) const;
  // The caller keeps the plan alive. `seconds` is null, or has room for the time of each step.
  nb::list run(const Inputs& inputs, bool as_torch, double* seconds = nullptr);
  size_t step_count() const { return steps_.size(); }
  Index arena_bytes() const { return arena_bytes_; }
  bool uses_openmp() const { return openmp_threads_ > 1; }

  nb::object notes = nb::none();
  std::vector<double> sampled_seconds;  // of each step, in a recent call
  Dims sizes;           // the free sizes that an OpenPlan made it for
  Index own_bytes = 0;  // about what it holds alone

 private:
  struct Port {
    int slot;
    DType dtype;
    Dims shape;
    Index bytes;
  };
  // What a call needs beside an arena, and leaves for the next one.
  struct CallState {
    std::vector<std::byte*> slots;
    std::vector<std::unique_ptr<StepState>> steps;
  };
  // What a slot allows. Its address is a multiple of any element size that divides `alignment`.
  struct Room {
    Index bytes;
    bool writable;
    uintptr_t alignment;
  };
  using Rooms = std::map<int, Room>;

  void declare(Rooms& rooms, int slot, Room room);
  std::vector<Port> declare_ports(Rooms& rooms, const Ports& ports, bool writable);
  void check_windows(const Rooms& rooms, size_t step) const;
  std::vector<Region> regions_of(const Step& step, const Places& places) const;
  void run_step(size_t step, std::byte* arena, CallState& call) const;
  void prepare(CallState& call) const;
  void place_inputs(const Inputs& inputs, std::byte** slots, std::byte* spare) const;
  [[noreturn]] void raise_id_error(const BadId& bad, size_t step) const;

  std::vector<std::shared_ptr<const Step>> steps_;
  std::vector<Port> inputs_, outputs_;
  std::vector<OutputMaker> makers_;
  Constants constants_;
  std::vector<std::byte*> fixed_slots_;             // by slot; null but for constants
  std::vector<std::pair<int, Index>> temporaries_;  // slot and offset
  // An arena holds the temporaries, the steps' scratch, then copies of inputs that need one.
  Index scratch_offset_ = 0, arena_bytes_ = 0;
  const Index guard_bytes_;
  int openmp_threads_;
  std::vector<std::vector<Region>> guarded_;  // by step, if there are guard bytes
  Dims signature_;
  nb::object arenas_owner_;
  Arenas* arenas_;
  Pool<CallState> calls_;  // after the steps, which its states must not outlive
  Index runs_ = 0;
};

template <>
inline Plan::Constant read(nb::handle array) {
  return std::make_shared<const HeldBuffer>(array, PyBUF_C_CONTIGUOUS);
}

}  // namespace fusion
