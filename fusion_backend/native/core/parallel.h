// Work shared among threads, in equal parts.
#pragma once

#include <omp.h>

#include <algorithm>

#include "core/operand.h"
#include "core/team.h"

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

// Calls body(thread) for each thread. The calls may come one after another, so none may wait.
template <class Body>
void on_each_thread(int threads, const Body& body) {
  run_parts(threads, [](const void* f, int part) { (*static_cast<const Body*>(f))(part); }, &body);
}

// Calls body(begin, end, thread) on ranges that cover [0, count), one at most for each thread.
// The body must not throw.
template <class Body>
void parallel_for(int threads, Index count, const Body& body) {
  const int parts = count <= 1 ? 1 : threads;
  const auto run_part = [&](int part) __attribute__((noinline)) {
    const Index begin = part_begin(count, part, parts), end = part_begin(count, part + 1, parts);
    if (begin < end) body(begin, end, part);
  };
  if (parts == 1) return run_part(0);
  on_each_thread(parts, run_part);
}

}  // namespace fusion
