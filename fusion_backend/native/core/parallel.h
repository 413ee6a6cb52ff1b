// Work shared among OpenMP's threads.
#pragma once

#include <omp.h>

#include <algorithm>

#include "core/operand.h"

namespace fusion {

inline void require_thread_count(int threads) {
  require(threads >= 1 && threads <= 4096, "the number of threads must be from 1 to 4096");
}

// The most threads that OpenMP promises to a region which this thread starts. Inside another region
// it is 1 even if nesting is on, since oneDNN never nests.
inline int team_limit() {
  return omp_in_parallel() || omp_get_max_active_levels() < 1 ? 1 : omp_get_thread_limit();
}

// Where part `part` begins, when `count` items are cut into `parts` that differ by one at most.
constexpr Index part_begin(Index count, Index part, Index parts) {
  return count / parts * part + std::min(part, count % parts);
}

// Calls body(begin, end, thread) on ranges that cover [0, count), one at most for each thread.
// The body must not throw. The team may be smaller than was asked for.
template <class Body>
void parallel_for(int threads, Index count, const Body& body) {
  const auto run_part = [&](int thread, int team) __attribute__((noinline)) {
    const Index begin = part_begin(count, thread, team), end = part_begin(count, thread + 1, team);
    if (begin < end) body(begin, end, thread);
  };
  if (threads == 1 || count <= 1) return run_part(0, 1);
  // All threads join even if some get nothing, as libgomp ends those that a team leaves out.
#pragma omp parallel num_threads(threads)
  run_part(omp_get_thread_num(), omp_get_num_threads());
}

}  // namespace fusion
