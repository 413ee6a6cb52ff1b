// The module, and its functions that concern the whole process.
#include <nanobind/ndarray.h>
#include <pthread.h>

#include "core/isa.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "python/bindings.h"
#include "python/tensors.h"

namespace fusion {
namespace {

nb::list available_isas() {
  nb::list names;
  for (int isa = 0; isa <= static_cast<int>(best_isa()); ++isa) {
    names.append(name_of(static_cast<Isa>(isa)));
  }
  return names;
}

nb::list cpu_features() {
  nb::list names;
  if (current_isa() >= Isa::avx2) names.append("avx2");
  if (current_isa() >= Isa::avx512) names.append("avx512");
  if (has_vnni()) names.append("vnni");
  if (has_bfloat16()) names.append("avx512_bf16");
  return names;
}

void set_max_threads(int count) {
  require_thread_count(count);
  omp_set_num_threads(count);
}

// A child has none of its parent's workers, and libgomp would wait for them forever. So they are
// dismissed before the fork, and each process starts new ones when it next needs them.
void guard_fork() {
  const auto dismiss = [] {
    omp_pause_resource_all(omp_pause_soft);
    dismiss_workers();
  };
  static const int status = pthread_atfork(dismiss, nullptr, nullptr);
  if (status != 0) throw std::bad_alloc();
}

nb::list list_pinned_cpus() {
  nb::list cpus;
  for (int cpu : pinned_cpus()) cpus.append(cpu);
  return cpus;
}

}  // namespace

nb::object allocate(Index bytes) {
  auto buffer = std::make_unique<Buffer>(bytes);
  const nb::capsule owner(buffer.get(),
                          [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  using Bytes = nb::ndarray<nb::numpy, uint8_t>;
  return Bytes(buffer.release()->data(), {static_cast<size_t>(bytes)}, owner).cast();
}

}  // namespace fusion

NB_MODULE(_core, module) {
  using namespace fusion;
  // A model that lives until the process ends is no leak.
  nb::set_leak_warnings(false);
  load_numpy();

  module.def("isa", [] { return name_of(current_isa()); });
  module.def("cpu_features", cpu_features);
  module.def("available_isas", available_isas);
  module.def("set_isa", [](const char* name) { set_isa(name); }, nb::arg("name"));
  module.def("max_threads", [] { return omp_get_max_threads(); });
  module.def("set_max_threads", set_max_threads, nb::arg("count"));
  module.def("dynamic_teams", [] { return omp_get_dynamic() != 0; });
  module.def("set_dynamic_teams", [](bool on) { omp_set_dynamic(on); }, nb::arg("on"));
  module.def("thread_limit", [] { return omp_get_thread_limit(); });
  module.def("team_limit", team_limit);
  module.def("pinned_cpus", list_pinned_cpus);
  module.def("confine", [](nb::handle cpus) { confine(read<std::vector<int>>(cpus)); });
  module.def("openmp_stalls", openmp_stalls);
  module.def("guard_fork", guard_fork);
  module.def("require_headroom", require_headroom);
  module.def("allocate", allocate, nb::arg("nbytes"));
  bind_steps(module);
  bind_primitive(module);
  bind_plan(module);
  bind_open_plan(module);
  bind_plan_cache(module);
}
