// Formulas, steps, and a factory for each kernel.
#include <set>

#include "kernels/bags.h"
#include "kernels/index_kernels.h"
#include "kernels/kernels.h"
#include "kernels/matrix_kernels.h"
#include "kernels/recurrent.h"
#include "kernels/retrieval.h"
#include "kernels/round_rows.h"
#include "python/bindings.h"

namespace fusion {

template <>
Reduction read(nb::handle value) {
  constexpr std::array names{"sum", "mean", "max", "min", "norm1", "norm2", "prod"};
  const std::string name = read<std::string>(value);
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) reject("there is no reduction '" + name + "'");
  return static_cast<Reduction>(found - names.begin());
}

template <>
Term read(nb::handle value) {
  return read_record<Term, Operand, Operand, OptionalOperand, OptionalOperand, std::optional<Index>,
                     OptionalOperand>(value);
}

template <>
Quantization read(nb::handle value) {
  return read_record<Quantization, float, int>(value);
}

template <>
Field read(nb::handle value) {
  return read_record<Field, std::vector<Term>, Reduction, Operand>(value);
}

template <>
LookupsCode read(nb::handle value) {
  return read_record<LookupsCode, Quantization, std::vector<OptionalOperand>>(value);
}

template <>
TakeIndex read(nb::handle value) {
  return read_record<TakeIndex, Operand, Index, Index>(value);
}

template <>
PoolWindow read(nb::handle value) {
  return read_record<PoolWindow, Index, Index, Index, Index>(value);
}

template <>
Groups read(nb::handle value) {
  return read_record<Groups, Index, Index>(value);
}

template <>
Int8Layer read(nb::handle value) {
  return read_record<Int8Layer, OptionalOperand, Operand, Operand, Operand, Operand,
                     OptionalOperand, OptionalOperand, int, std::optional<Instruction>, float,
                     float, OptionalOperand, int, bool, Groups>(value);
}

template <>
Pairing read(nb::handle value) {
  return read_record<Pairing, Operand, float>(value);
}

template <>
Scoring read(nb::handle value) {
  return read_record<Scoring, float, std::optional<float>, bool, std::optional<float>, bool, bool>(
      value);
}

template <>
ItemScores read(nb::handle value) {
  return read_record<ItemScores, Operand, Operand, Operand, OptionalOperand, float, OptionalOperand,
                     OptionalOperand, OptionalOperand, bool, bool, float>(value);
}

namespace {

auto argument(const char* name) { return nb::arg(name).none(); }
auto argument(const auto& with_default) { return with_default; }

// Each argument is read as the type that the kernel's factory declares.
template <class... Arguments, class... Names>
void def_step(nb::module_& module, const char* name, Forms<StepPtr(Arguments...)> forms,
              Names... names) {
  const auto make = [forms](Unread<Arguments>... values) {
    return remakeable([factory = forms.current(), ... kept = nb::borrow(values)] {
      return factory(read<std::decay_t<Arguments>>(kept)...);
    });
  };
  module.def(name, make, argument(names)...);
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
      .def_ro("is_onednn", &SharedStep::is_onednn)
      .def_prop_ro("reads",
                   [](const SharedStep& self) { return slots_of(self.step->read_windows()); })
      .def_prop_ro("writes",
                   [](const SharedStep& self) { return slots_of(self.step->written_windows()); });

  nb::class_<Formula>(module, "Formula")
      .def(
          "__init__",
          [](Formula* self, nb::handle inputs, nb::handle instructions) {
            new (self) Formula(read<std::vector<DType>>(inputs),
                               read<std::vector<Instruction>>(instructions));
          },
          nb::arg("inputs"), nb::arg("instructions"));

#define DEF_STEP(name, ...) def_step(module, #name, FUSION_FORMS(name), __VA_ARGS__)
  DEF_STEP(fully_connected, "source", "panels", "bias", "addend", "low", "high", "out", "threads",
           nb::arg("activation") = nb::none(), nb::arg("pairing") = nb::none());
  module.def("paired_spans", [] { return nb::make_tuple(kPairedSpan, kPairedUnit); });
  DEF_STEP(matmul, "a", "b", "scale", "out", "threads");
  DEF_STEP(attention, "query", "key", "value", "masks", "scoring", "out", "threads",
           nb::arg("band") = nb::none(), nb::arg("spans") = nb::none());
  DEF_STEP(winograd_filters, "weight", "out", "threads");
  DEF_STEP(winograd, "source", "weight", "filters", "bias", "addend", "low", "high", "top", "left",
           "out", "threads");
  DEF_STEP(recurrent, "cell", "gates", "panels", "bias", "projection", "lengths", "reverse",
           "states", "out", "threads");
  module.def("vector_lanes", [] { return FUSION_FORMS(vector_lanes).current()(); });
  module.def("panel_width", [] { return FUSION_FORMS(panel_width).current()(); });

  DEF_STEP(round_rows, "source", "factors", "bytes", "scales", "threads");
  DEF_STEP(int8_layer, "source", "row_rank", "layer", "out", "threads");
  module.def("int8_panel_widths", [] {
    return nb::make_tuple(kInt8PanelColumns, FUSION_FORMS(int8_strip_width).current()());
  });

  const nb::arg_v wide = nb::arg("wide") = false;
  DEF_STEP(arange, "start", "step", "out");
  DEF_STEP(nonzero, "mask", "out");
  DEF_STEP(repeat_indices, "repeats", "out");
  DEF_STEP(copy, "pairs", "threads");
  DEF_STEP(elementwise, "formula", "inputs", "out", "threads");
  DEF_STEP(reduce, "op", "source", "axes", "out", "threads", wide);
  DEF_STEP(cumsum, "source", "axis", "out", "threads");
  DEF_STEP(sort, "source", "axis", "descending", "values", "indices", "threads");
  DEF_STEP(topk, "source", "axis", "largest", "sorted", "values", "indices", "threads");
  DEF_STEP(linear_topk, "queries", "scores", "values", "indices", "threads");
  DEF_STEP(searchsorted, "lines", "values", "right", "out", "threads");
  DEF_STEP(scatter, "source", "index", "axis", "wrap", "reduction", "out");
  DEF_STEP(distances, "norm", "a", "b", "out", "threads");
  DEF_STEP(grid_sample, "source", "grid", "nearest", "padding", "align_corners", "out", "threads");
  DEF_STEP(softmax, "source", "axis", "log", "out", "threads", wide);
  DEF_STEP(lookups, "fields", "dense", "threads", wide, nb::arg("code") = nb::none());
  DEF_STEP(embedding_bag, "table", "ids", "starts", "weights", "skip", "reduction", "out",
           "threads", wide, nb::arg("table_scales") = nb::none());
  DEF_STEP(sliced_embedding_bag, "table", "ids", "starts", "weights", "skip", "reduction", "out",
           "threads", wide, nb::arg("table_scales") = nb::none());
  DEF_STEP(take, "source", "indices", "wrap", "out", "threads");
  DEF_STEP(normalize, "source", "residual", "weight", "bias", "eps", "center", "out", "threads",
           wide);
  DEF_STEP(group_norm, "source", "groups", "weight", "bias", "eps", "out", "threads");
  DEF_STEP(pool, "op", "source", "windows", "out", "threads", nb::arg("source_code") = nb::none(),
           nb::arg("out_code") = nb::none());
}

}  // namespace fusion
