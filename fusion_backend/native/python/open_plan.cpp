// A plan for a range of sizes. It keeps the arguments that each step was made from, and for other
// sizes makes the step again from those. So every check of a step or a plan is made for each size.
#include "core/sizes.h"
#include "python/plan.h"

namespace fusion {
namespace {

// Steps that stand for one step of a plan.
class Sequence final : public Step {
 public:
  explicit Sequence(const std::vector<SharedStep>& steps) : Step(steps[0].step->kernel(), 1) {
    Index scratch = 0;
    for (const SharedStep& shared : steps) {
      const Step& step = *steps_.emplace_back(shared.step);
      for (const Operand& window : step.read_windows()) reads(window);
      for (const Operand& window : step.written_windows()) writes(window);
      scratch = std::max(scratch, step.scratch_bytes());
      openmp_threads_ = std::max(openmp_threads_, step.openmp_threads());
    }
    reserve_scratch(0, scratch);
  }

  int openmp_threads() const override { return openmp_threads_; }

  std::unique_ptr<StepState> make_state() const override {
    auto state = std::make_unique<State>();
    for (const auto& step : steps_) state->parts.push_back(step->make_state());
    return state;
  }

  void run(const Frame& frame) const override {
    const auto& states = static_cast<State*>(frame.state)->parts;
    for (size_t i = 0; i < steps_.size(); ++i) {
      steps_[i]->run({frame.slots, frame.scratch, states[i].get()});
    }
  }

 private:
  struct State : StepState {
    std::vector<std::unique_ptr<StepState>> parts;
  };
  std::vector<std::shared_ptr<const Step>> steps_;
  int openmp_threads_ = 1;
};

nb::tuple as_tuple(const Dims& dims) {
  nb::list items;
  for (Index item : dims) items.append(item);
  return items_of(items);
}

// Python makes oneDNN's steps, from operands at the sizes of the plan that is being made.
SharedStep deferred(nb::object make, nb::object operands, nb::object threads) {
  SharedStep shared = remakeable([=]() -> std::shared_ptr<const Step> {
    nb::list known;
    for (const Operand& x : read<std::vector<Operand>>(operands)) {
      known.append(nb::make_tuple(x.slot, x.offset, name_of(x.dtype), as_tuple(x.shape),
                                  as_tuple(x.strides)));
    }
    const auto steps = read<std::vector<SharedStep>>(make(known, read<int>(threads)));
    if (steps.size() <= 1) return steps.empty() ? nullptr : steps[0].step;
    return std::make_shared<Sequence>(steps);
  });
  shared.is_onednn = true;
  return shared;
}

class OpenPlan {
 public:
  OpenPlan(const SizeProgram& sizes, nb::handle once, nb::handle steps, nb::object inputs,
           nb::object outputs, nb::handle constants, nb::object temporaries, nb::object held,
           nb::pointer_and_handle<Arenas> arenas, Index guard_bytes, int openmp_threads)
      : sizes_(sizes),
        once_(read<std::vector<SharedStep>>(once)),
        steps_(read<std::vector<SharedStep>>(steps)),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        temporaries_(std::move(temporaries)),
        held_(std::move(held)),
        constants_(read<Plan::Constants>(constants)),
        arenas_(nb::borrow(arenas.h)),
        guard_bytes_(guard_bytes),
        openmp_threads_(openmp_threads) {}

  nb::object at(nb::handle given) const {
    const Dims sizes = read<Dims>(given);
    const std::optional<Dims> values = sizes_.evaluate(sizes);
    if (!values) return nb::none();
    const SizeScope scope(&*values);
    Plan::Parts once, parts;
    if (!remake(once_, once) || !remake(steps_, parts)) return nb::none();
    parts.inputs = read<Plan::Ports>(inputs_);
    parts.outputs = read<Plan::Ports>(outputs_);
    parts.constants = constants_;
    Index held_bytes = 0;
    for (const auto& [slot, bytes] : read<std::map<int, Index>>(held_)) {
      parts.constants[slot] = read<Plan::Constant>(allocate(bytes));
      held_bytes += bytes;
    }
    const auto temporaries = read<std::map<int, Index>>(temporaries_);
    if (!once_.empty()) {
      once.constants = parts.constants;
      const nb::object plan = make(std::move(once), temporaries, nb::type<Arenas>()());
      nb::inst_ptr<Plan>(plan)->run(*BorrowedInputs(), false);
    }
    nb::object plan = make(std::move(parts), temporaries, arenas_);
    nb::inst_ptr<Plan>(plan)->sizes = sizes;
    nb::inst_ptr<Plan>(plan)->own_bytes += held_bytes;
    return plan;
  }

 private:
  // Returns whether each step has a form for the present sizes.
  static bool remake(const std::vector<SharedStep>& steps, Plan::Parts& parts) {
    for (const SharedStep& shared : steps) {
      if (!parts.steps.emplace_back(shared.remake ? shared.remake() : shared.step)) return false;
    }
    return true;
  }

  nb::object make(Plan::Parts parts, const std::map<int, Index>& temporaries,
                  nb::handle arenas) const {
    std::vector<std::vector<int>> touched;
    for (const auto& step : parts.steps) {
      std::vector<int>& slots = touched.emplace_back();
      for (const Operand& window : step->read_windows()) slots.push_back(window.slot);
      for (const Operand& window : step->written_windows()) slots.push_back(window.slot);
    }
    parts.places = place(temporaries, touched, guard_bytes_);
    auto plan = std::make_unique<Plan>(std::move(parts), arenas, guard_bytes_, openmp_threads_);
    return nb::cast(plan.release(), nb::rv_policy::take_ownership);
  }

  SizeProgram sizes_;
  std::vector<SharedStep> once_, steps_;
  nb::object inputs_, outputs_, temporaries_, held_;
  Plan::Constants constants_;
  nb::object arenas_;
  Index guard_bytes_;
  int openmp_threads_;
};

}  // namespace

void bind_open_plan(nb::module_& module) {
  nb::class_<Size>(module, "Size")
      .def(nb::init<size_t, Index>(), nb::arg("number"), nb::arg("traced"))
      .def_ro("number", &Size::number)
      .def_ro("traced", &Size::traced);

  nb::class_<SizeProgram>(module, "SizeProgram")
      .def(nb::init<int>(), nb::arg("inputs"))
      .def("append",
           [](SizeProgram& self, const char* op, Index a, Index b) { return self.append(op, a, b); })
      .def("evaluate", [](const SizeProgram& self, nb::handle sizes) -> nb::object {
        const std::optional<Dims> values = self.evaluate(read<Dims>(sizes));
        if (!values) return nb::none();
        return as_tuple(*values);
      });

  module.def("deferred", deferred, nb::arg("make"), nb::arg("operands"), nb::arg("threads"));
  module.def("place", [](nb::handle sizes, nb::handle steps, Index guard) {
    nb::dict places;
    for (const auto& [slot, found] : place(read<std::map<int, Index>>(sizes),
                                           read<std::vector<std::vector<int>>>(steps), guard)) {
      places[nb::int_(slot)] = nb::make_tuple(found.first, found.second);
    }
    return places;
  });

  nb::class_<OpenPlan>(module, "OpenPlan")
      .def(nb::init<const SizeProgram&, nb::handle, nb::handle, nb::object, nb::object, nb::handle,
                    nb::object, nb::object, nb::pointer_and_handle<Arenas>, Index, int>())
      .def("at", &OpenPlan::at, nb::arg("sizes"));
}

}  // namespace fusion
