// Programs, steps, and a factory for each kernel.
#include <set>

#include "kernels/kernels.h"
#include "kernels/matrix_kernels.h"
#include "python/bindings.h"

namespace fusion {
namespace {

// Each argument is read as the type that the kernel's factory declares.
template <class... Arguments, class... Names>
void def_step(nb::module_& module, const char* name, Forms<StepPtr(Arguments...)> forms,
              Names... names) {
  const auto make = [forms](Unread<Arguments>... values) {
    return SharedStep{forms.current()(read<std::decay_t<Arguments>>(values)...)};
  };
  module.def(name, make, nb::arg(names).none()...);
}

nb::list slots_of(const std::vector<Operand>& windows) {
  std::set<int> seen;
  nb::list slots;
  for (const Operand& window : windows) {
    if (seen.insert(window.slot).second) slots.append(window.slot);
  }
  return slots;
}

}  // namespace

void bind_steps(nb::module_& module) {
  nb::class_<SharedStep>(module, "Step")
      .def_prop_ro("kernel", [](const SharedStep& self) { return self.step->kernel().c_str(); })
      .def_prop_ro("reads",
                   [](const SharedStep& self) { return slots_of(self.step->read_windows()); })
      .def_prop_ro("writes",
                   [](const SharedStep& self) { return slots_of(self.step->written_windows()); });

  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, nb::handle inputs, nb::handle instructions) {
            new (self) Program(read<std::vector<DType>>(inputs),
                               read<std::vector<Instruction>>(instructions));
          },
          nb::arg("inputs"), nb::arg("instructions"));

#define DEF_STEP(name, ...) def_step(module, #name, FUSION_FORMS(name), __VA_ARGS__)
  DEF_STEP(fully_connected, "source", "panels", "bias", "addend", "low", "high", "out", "threads");
  DEF_STEP(matmul, "a", "b", "scale", "out", "threads");
  DEF_STEP(attention, "query", "key", "value", "masks", "scale", "causal", "masked_rows_zero",
           "out", "threads");
  DEF_STEP(winograd_filters, "weight", "out", "threads");
  DEF_STEP(winograd, "source", "weight", "filters", "bias", "addend", "low", "high", "top", "left",
           "out", "threads");
  module.def("vector_lanes", [] { return FUSION_FORMS(vector_lanes).current()(); });
  module.def("panel_width", [] { return FUSION_FORMS(panel_width).current()(); });

  DEF_STEP(copy, "pairs", "threads");
  DEF_STEP(elementwise, "program", "inputs", "out", "threads");
}

}  // namespace fusion
