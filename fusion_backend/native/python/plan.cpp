#include "python/plan.h"

#include <unistd.h>

#include <chrono>

#include "core/team.h"
#include "kernels/kernels.h"

namespace fusion {
namespace {

nb::handle id_error, not_finite_error;

// Copies to contiguous memory, and returns where the copy ends.
std::byte* pack(std::byte* from, std::span<const Index> shape, std::span<const Index> strides,
                Index element_size, std::byte* to) {
  if (shape.size() > 2) {
    for (Index i = 0; i < shape[0]; ++i) {
      to = pack(from + i * strides[0] * element_size, shape.subspan(1), strides.subspan(1),
                element_size, to);
    }
    return to;
  }
  const Index rows = shape.size() == 2 ? shape[0] : 1, columns = shape.back();
  FUSION_FORMS(copy_tile).by_isa[static_cast<int>(best_isa())](
      {from, strides[0], strides.back()}, {to, columns, 1}, rows, columns, element_size);
  return to + rows * columns * element_size;
}

// Python ends a daemon thread here once it is shutting down, by unwinding its stack. That would
// release objects without the GIL, so the thread waits for the process to end instead.
void reacquire_gil(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    while (true) pause();
  }
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The notes may refer to the plan, so the garbage collector has to see them.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Plan>(self)->notes.ptr());
  return 0;
}

int clear(PyObject* self) {
  if (nb::inst_ready(self)) std::exchange(nb::inst_ptr<Plan>(self)->notes, nb::none());
  return 0;
}

nb::list run(Plan& plan, nb::handle tensors, bool as_torch, double* seconds) {
  const BorrowedInputs inputs;
  plan.read_matching(*inputs, tensors);
  return plan.run(*inputs, as_torch, seconds);
}

nb::tuple profile(Plan& plan, nb::handle tensors, bool as_torch) {
  std::vector<double> seconds(plan.step_count());
  const nb::list results = run(plan, tensors, as_torch, seconds.data());
  nb::list times;
  for (double time : seconds) times.append(time);
  return nb::make_tuple(results, times);
}

void construct(Plan* self, nb::handle steps, nb::handle inputs, nb::handle outputs,
               nb::handle constants, nb::handle temporaries, nb::pointer_and_handle<Arenas> arenas,
               Index guard_bytes) {
  Plan::Parts parts{{}, read<Plan::Ports>(inputs), read<Plan::Ports>(outputs),
                    read<Plan::Constants>(constants), read<Places>(temporaries)};
  for (const SharedStep& shared : read<std::vector<SharedStep>>(steps)) {
    parts.steps.push_back(shared.step);
  }
  new (self) Plan(std::move(parts), arenas.h, guard_bytes);
}

template <auto kMember>
nb::tuple as_tuple(const Plan& plan) {
  nb::list items;
  for (const auto item : plan.*kMember) items.append(item);
  return items_of(items);
}

// Never destroyed, since a daemon thread may still be in a call when the process ends.
Pool<Inputs>& inputs_pool = *new Pool<Inputs>;

}  // namespace

BorrowedInputs::BorrowedInputs() : Loan(inputs_pool) {}

Plan::Plan(Parts parts, nb::handle arenas, Index guard_bytes, int openmp_threads)
    : steps_(std::move(parts.steps)),
      constants_(std::move(parts.constants)),
      guard_bytes_(guard_bytes),
      openmp_threads_(openmp_threads),
      arenas_owner_(nb::borrow(arenas)),
      arenas_(nb::inst_ptr<Arenas>(arenas)) {
  require(guard_bytes >= 0 && guard_bytes <= kMaxCount && guard_bytes % kCacheLine == 0,
          "guard bytes come in whole cache lines");
  Rooms rooms;
  inputs_ = declare_ports(rooms, parts.inputs, false);
  outputs_ = declare_ports(rooms, parts.outputs, true);
  for (const Port& input : inputs_) append_signature(signature_, input.dtype, input.shape);
  for (const Port& output : outputs_) makers_.emplace_back(output.dtype, output.shape);

  for (const auto& [slot, constant] : constants_) {
    const HeldBuffer& buffer = *constant;
    declare(rooms, slot,
            {buffer->len, !buffer->readonly, reinterpret_cast<uintptr_t>(buffer.data())});
    fixed_slots_[slot] = buffer.data();
  }
  for (const auto& [slot, place] : parts.places) {
    const auto [offset, bytes] = place;
    require(offset >= guard_bytes && offset <= kMaxCount && bytes >= 0 && bytes <= kMaxCount,
            "a temporary's offset or size is negative or too large");
    declare(rooms, slot, {bytes, true, static_cast<uintptr_t>(offset)});
    temporaries_.emplace_back(slot, offset);
    scratch_offset_ = std::max(scratch_offset_, round_up(offset + bytes, kCacheLine));
  }
  scratch_offset_ += 2 * guard_bytes;
  arena_bytes_ = scratch_offset_;
  constexpr Index kBytesOfWindow = 512;  // as its step and the plan describe it
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = *steps_[i];
    check_windows(rooms, i);
    arena_bytes_ = std::max(arena_bytes_, scratch_offset_ + step.scratch_bytes());
    openmp_threads_ = std::max(openmp_threads_, step.openmp_threads());
    own_bytes += kBytesOfWindow * (step.read_windows().size() + step.written_windows().size());
    if (guard_bytes > 0) guarded_.push_back(regions_of(step, parts.places));
  }
  arena_bytes_ += guard_bytes;
}

void Plan::declare(Rooms& rooms, int slot, Room room) {
  constexpr int kMaxSlots = 1 << 24;
  require(slot >= 0 && slot < kMaxSlots, "a slot's number is negative or too large");
  if (!rooms.emplace(slot, room).second) reject("slot " + std::to_string(slot) + " has two places");
  if (slot >= std::ssize(fixed_slots_)) fixed_slots_.resize(slot + 1);
}

std::vector<Plan::Port> Plan::declare_ports(Rooms& rooms, const Ports& ports, bool writable) {
  std::vector<Port> declared;
  for (const auto& [slot, dtype, shape] : ports) {
    declared.push_back({slot, dtype, shape, count_of(shape) * size_of(dtype)});
    declare(rooms, slot, {declared.back().bytes, writable, static_cast<uintptr_t>(size_of(dtype))});
  }
  return declared;
}

void Plan::check_windows(const Rooms& rooms, size_t step) const {
  const auto check = [&](const Operand& window, bool written) {
    const auto fail = [&](const std::string& fault) {
      reject("step " + std::to_string(step) + " (" + steps_[step]->kernel() + ") " +
             (written ? "writes" : "reads") + " slot " + std::to_string(window.slot) + fault);
    };
    const auto found = rooms.find(window.slot);
    if (found == rooms.end()) fail(", which has no place");
    if (window.count() == 0) return;
    const Room& room = found->second;
    const Index size = size_of(window.dtype), end = (window.offset + window.extent()) * size;
    if (written && !room.writable) fail(", which is read-only");
    if (room.alignment % size != 0) fail(", which is not aligned for its dtype");
    if (end > room.bytes) {
      fail(" up to byte " + std::to_string(end) + " of " + std::to_string(room.bytes));
    }
  };
  for (const Operand& window : steps_[step]->read_windows()) check(window, false);
  for (const Operand& window : steps_[step]->written_windows()) check(window, true);
}

std::vector<Region> Plan::regions_of(const Step& step, const Places& places) const {
  std::vector<Region> regions{{"its scratch", scratch_offset_, step.scratch_bytes()}};
  for (const auto* windows : {&step.read_windows(), &step.written_windows()}) {
    for (const Operand& window : *windows) {
      if (const auto found = places.find(window.slot); found != places.end()) {
        const auto [offset, bytes] = found->second;
        regions.push_back({"slot " + std::to_string(window.slot), offset, bytes});
      }
    }
  }
  return regions;
}

void Plan::read_matching(Inputs& inputs, nb::handle tensors) const {
  if (!inputs.read(tensors)) {
    nb::raise_type_error("input %zu is not a plain CPU tensor or array of a native dtype",
                         inputs.views().size());
  }
  if (inputs.signature() == signature_) return;
  if (inputs.views().size() != inputs_.size()) {
    reject("the plan takes " + std::to_string(inputs_.size()) + " inputs, not " +
           std::to_string(inputs.views().size()));
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Inputs::View& view = inputs.views()[i];
    const Dims shape(inputs.shape(view).begin(), inputs.shape(view).end());
    if (view.dtype != inputs_[i].dtype) {
      nb::raise_type_error("input %zu must be %s, not %s", i, name_of(inputs_[i].dtype),
                           name_of(view.dtype));
    }
    if (shape != inputs_[i].shape) {
      reject("input " + std::to_string(i) + " must have shape " + to_string(inputs_[i].shape) +
             ", not " + to_string(shape));
    }
  }
}

void Plan::prepare(CallState& call) const {
  if (call.slots.empty()) call.slots = fixed_slots_;
  while (call.steps.size() < steps_.size()) {
    call.steps.push_back(steps_[call.steps.size()]->make_state());
  }
}

void Plan::place_inputs(const Inputs& inputs, std::byte** slots, std::byte* spare) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Inputs::View& view = inputs.views()[i];
    if (inputs.is_contiguous(view)) {
      slots[inputs_[i].slot] = view.data;
    } else {
      slots[inputs_[i].slot] = spare;
      pack(view.data, inputs.shape(view), inputs.strides(view), size_of(view.dtype), spare);
      spare += round_up(inputs_[i].bytes, kCacheLine);
    }
  }
}

void Plan::run_step(size_t step, std::byte* arena, CallState& call) const {
  const Frame frame{call.slots.data(), arena + scratch_offset_, call.steps[step].get()};
  if (guard_bytes_ == 0) return steps_[step]->run(frame);
  const Guards guards(arena, arena_bytes_, guarded_[step], guard_bytes_);
  steps_[step]->run(frame);
  guards.check(steps_[step]->kernel());
}

nb::list Plan::run(const Inputs& inputs, bool as_torch, double* seconds) {
  const Pool<CallState>::Loan call(calls_);
  prepare(*call);
  std::byte** const slots = call->slots.data();

  Index bytes = arena_bytes_;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!inputs.is_contiguous(inputs.views()[i])) bytes += round_up(inputs_[i].bytes, kCacheLine);
    if (bytes > 4 * kMaxCount) throw std::bad_alloc();
  }
  const Arenas::Loan arena(*arenas_);
  arenas_->fit(*arena, bytes);

  nb::list results;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    std::byte*& data = slots[outputs_[i].slot];
    results.append(as_torch ? makers_[i].make_tensor(data) : makers_[i].make_array(data));
  }

  // A thread's first call starts its workers, and a plan's first may generate kernels.
  thread_local bool has_called = false;
  if (!has_called || runs_ == 0) require_headroom();
  has_called = true;

  // The first call finds the caches cold, so the second is timed too.
  constexpr Index kSampledEvery = 256;
  const bool is_sampled = !seconds && (runs_ < 2 || runs_ % kSampledEvery == 0);
  std::vector<double> sample(is_sampled ? steps_.size() : 0);
  if (is_sampled) seconds = sample.data();
  ++runs_;

  size_t step = 0;
  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    std::optional<OnOpenMp> team;
    if (uses_openmp()) team.emplace(openmp_threads_);
    for (const auto& [slot, offset] : temporaries_) slots[slot] = arena->data() + offset;
    place_inputs(inputs, slots, arena->data() + arena_bytes_);
    for (; step < steps_.size(); ++step) {
      const double start = seconds ? now() : 0;
      run_step(step, arena->data(), *call);
      if (seconds) seconds[step] = now() - start;
    }
  } catch (...) {
    failure = std::current_exception();
  }
  reacquire_gil(thread);
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const BadId& bad) {
    raise_id_error(bad, step);
  } catch (const NotFinite&) {
    PyErr_Format(not_finite_error.ptr(), "step %zu quantized a value that is not finite", step);
    nb::raise_python_error();
  }
  if (seconds) sampled_seconds.assign(seconds, seconds + steps_.size());
  return results;
}

void Plan::raise_id_error(const BadId& bad, size_t step) const {
  const nb::object value = std::visit([](auto id) { return nb::cast(id); }, bad.value);
  const nb::object error =
      id_error(nb::str("id {} is out of range (step {}, source {}, element {} of slot {})")
                   .format(value, step, bad.source, bad.element, bad.slot));
  error.attr("plan") = nb::find(this);
  error.attr("step") = step;
  error.attr("source") = bad.source;
  error.attr("slot") = bad.slot;
  error.attr("element") = bad.element;
  error.attr("value") = value;
  PyErr_SetObject(id_error.ptr(), error.ptr());
  nb::raise_python_error();
}

void bind_plan(nb::module_& module) {
  id_error = PyErr_NewException("fusion_backend.native._core.IdError", PyExc_IndexError, nullptr);
  if (!id_error) nb::raise_python_error();
  module.attr("IdError") = id_error;
  module.attr("SANITIZED") = kSanitized;
  not_finite_error = PyErr_NewException("fusion_backend.native._core.NotFiniteError",
                                        PyExc_ArithmeticError, nullptr);
  if (!not_finite_error) nb::raise_python_error();
  module.attr("NotFiniteError") = not_finite_error;

  nb::class_<Arenas>(module, "Arenas").def(nb::init<>()).def_prop_ro("nbytes", &Arenas::bytes);

  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                      {Py_tp_clear, reinterpret_cast<void*>(clear)},
                                      {0, nullptr}};
  nb::class_<Plan>(module, "Plan", nb::type_slots(slots), nb::is_weak_referenceable())
      .def("__init__", construct, nb::arg("steps"), nb::arg("inputs"), nb::arg("outputs"),
           nb::arg("constants"), nb::arg("temporaries"), nb::arg("arenas"),
           nb::arg("guard_bytes") = 0)
      .def_prop_ro("sizes", as_tuple<&Plan::sizes>)
      .def_prop_ro("sampled_seconds", as_tuple<&Plan::sampled_seconds>)
      .def_prop_ro("arena_bytes", &Plan::arena_bytes)
      .def_ro("own_bytes", &Plan::own_bytes)
      .def_rw("notes", &Plan::notes, nb::for_setter(nb::arg("notes").none()))
      .def(
          "run",
          [](Plan& self, nb::handle tensors, bool as_torch) {
            return run(self, tensors, as_torch, nullptr);
          },
          nb::arg("tensors"), nb::arg("as_torch"))
      .def("profile", profile, nb::arg("tensors"), nb::arg("as_torch"));
}

}  // namespace fusion
