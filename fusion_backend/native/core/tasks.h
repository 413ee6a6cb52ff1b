// Tasks shared among threads, for work so long that one slow core would hold up the rest.
#pragma once

#include "core/parallel.h"

namespace fusion {

// Calls body(task, thread) for each task in [0, count). The body must not throw.
//
// A thread works through a range of its own in order, the same at each call, which keeps its caches
// and its prefetches useful. Then it helps its neighbours.
template <class Body>
void for_each_task(int threads, Index count, const Body& body) {
  const auto run = [&](Index task, int thread) __attribute__((noinline)) { body(task, thread); };
  if (threads == 1 || count <= 1) {
    for (Index task = 0; task < count; ++task) run(task, 0);
    return;
  }
  constexpr int kMaxRanges = 128, kMaxVisits = 4;
  struct alignas(kCacheLine) Range {
    Index next, end;
  } ranges[kMaxRanges];
  const int range_count = std::min(threads, kMaxRanges);
  for (int i = 0; i < range_count; ++i) {
    ranges[i] = {part_begin(count, i, range_count), part_begin(count, i + 1, range_count)};
  }
  on_each_thread(threads, [&](int thread) {
    for (int visit = 0; visit < std::min(range_count, kMaxVisits); ++visit) {
      Range& range = ranges[(thread + visit) % range_count];
      Index task;
      while ((task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED)) < range.end) {
        run(task, thread);
      }
    }
  });
}

}  // namespace fusion
