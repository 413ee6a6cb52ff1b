// The parts of the module.
#pragma once

#include <functional>

#include "python/arguments.h"

namespace fusion {

// What Python knows as a Step. Plans share the step, and let go of it under the GIL.
struct SharedStep {
  std::shared_ptr<const Step> step;
  // Makes it for the sizes of the present SizeScope, or gives null. Empty if none of them is open.
  std::function<std::shared_ptr<const Step>()> remake = {};
  bool is_onednn = false;
};

// The step that `make` gives. It must own the Python objects that it reads.
template <class Make>
SharedStep remakeable(const Make& make) {
  const SizeScope scope;
  SharedStep shared{make()};
  require(shared.step != nullptr, "there is no step for the sizes that are being traced");
  if (scope.has_read_any()) shared.remake = make;
  return shared;
}

// Uninitialised bytes, as a NumPy array.
nb::object allocate(Index bytes);

void bind_steps(nb::module_& module);
void bind_primitive(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_open_plan(nb::module_& module);
void bind_plan_cache(nb::module_& module);

}  // namespace fusion
