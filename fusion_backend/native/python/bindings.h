// The parts of the module.
#pragma once

#include "python/arguments.h"

namespace fusion {

// What Python knows as a Step. Plans share the step, and let go of it under the GIL.
struct SharedStep {
  std::shared_ptr<const Step> step;
};

void bind_steps(nb::module_& module);
void bind_primitive(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_plan_cache(nb::module_& module);

}  // namespace fusion
