#include "core/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <optional>

#include "core/operand.h"

namespace fusion {
namespace {

std::optional<Isa> chosen;

Isa supported_by_cpu() {
#ifdef __x86_64__
  // Every CPU that has these two has F16C, which older versions of Clang cannot ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::portable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::portable;
#endif
}

std::string limit_in_environment() {
  const char* value = std::getenv("ONEDNN_MAX_CPU_ISA");
  if (!value || !*value) value = std::getenv("DNNL_MAX_CPU_ISA");
  std::string limit = value ? value : "";
  for (char& letter : limit) letter = std::toupper(static_cast<unsigned char>(letter));
  return limit;
}

Isa allowed_by_environment() {
  const std::string limit = limit_in_environment();
  if (limit == "SSE41" || limit == "AVX") return Isa::portable;
  return limit.starts_with("AVX2") ? Isa::avx2 : Isa::avx512;
}

bool vnni_is_usable([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  const std::string limit = limit_in_environment();
  if (limit == "AVX2" || limit == "AVX512_CORE") return false;
  if (isa == Isa::avx512) return __builtin_cpu_supports("avx512vnni");
  unsigned features = 0, unused;  // older compilers cannot ask for AVX-VNNI by name
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1;
#else
  return false;
#endif
}

bool bfloat16_is_usable() {
#ifdef __x86_64__
  const std::string limit = limit_in_environment();
  if (limit == "AVX512_CORE" || limit == "AVX512_CORE_VNNI") return false;
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace

const char* name_of(Isa isa) {
  constexpr const char* names[] = {"portable", "avx2", "avx512"};
  return names[static_cast<int>(isa)];
}

Isa best_isa() {
  static const Isa best = std::min(supported_by_cpu(), allowed_by_environment());
  return best;
}

Isa current_isa() { return chosen.value_or(best_isa()); }

bool has_vnni() {
  static const bool usable[] = {false, vnni_is_usable(Isa::avx2), vnni_is_usable(Isa::avx512)};
  return usable[static_cast<int>(current_isa())];
}

bool has_bfloat16() {
  static const bool usable = bfloat16_is_usable();
  return usable && current_isa() == Isa::avx512;
}

void set_isa(std::string_view name) {
  for (Isa isa : {Isa::portable, Isa::avx2, Isa::avx512}) {
    if (name == name_of(isa) && isa <= best_isa()) {
      chosen = isa;
      return;
    }
  }
  reject("'" + std::string(name) + "' is not available; the best here is " + name_of(best_isa()));
}

}  // namespace fusion
