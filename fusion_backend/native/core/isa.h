// The instruction sets that kernels are compiled for, and the choice among them.
#pragma once

#include <string_view>

namespace fusion {

enum class Isa { portable, avx2, avx512 };

const char* name_of(Isa isa);
// The best that the CPU has and ONEDNN_MAX_CPU_ISA allows.
Isa best_isa();
Isa current_isa();
void set_isa(std::string_view name);
// Whether the current form may multiply bytes with VNNI, which is no form of its own.
bool has_vnni();
// Likewise, for AVX-512 BF16.
bool has_bfloat16();

// The forms of one function, by instruction set.
template <class Function>
struct Forms {
  Function* by_isa[3];
  Function* current() const { return by_isa[static_cast<int>(current_isa())]; }
};

}  // namespace fusion

// Declares a function that a file in kernels/ defines, in the namespace of each of its forms.
#define FUSION_KERNEL(...) \
  namespace portable {     \
  __VA_ARGS__;             \
  }                        \
  namespace avx2 {         \
  __VA_ARGS__;             \
  }                        \
  namespace avx512 {       \
  __VA_ARGS__;             \
  }

#ifdef __x86_64__
#define FUSION_FORMS(name) \
  (Forms<decltype(portable::name)>{{portable::name, avx2::name, avx512::name}})
#else
#define FUSION_FORMS(name) (Forms<decltype(portable::name)>{{portable::name}})
#endif
