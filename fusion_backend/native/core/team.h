// The threads that share a step's work.
//
// OpenMP's threads all have to reach the end of a region, and spin until they do. So a call waits
// for milliseconds whenever one of them is asleep on a busy core. Our own workers are only offered
// their parts, and the caller takes back what they have not begun.
#pragma once

#include <vector>

namespace fusion {

// Calls run(context, part) once for each part below `parts`, and returns when all have ended.
void run_parts(int parts, void (*run)(const void*, int), const void* context);

// While one exists, this thread's parts go to OpenMP. oneDNN and torch can use no other threads,
// and two teams that take turns would spin on each other's cores.
class OnOpenMp {
 public:
  explicit OnOpenMp(int threads);
  OnOpenMp(const OnOpenMp&) = delete;
  ~OnOpenMp();

 private:
  const int threads_;
  const bool began_late_;
};

// Whether OpenMP's threads have lately kept a call waiting, so that one thread would be faster.
bool openmp_stalls();

// The CPUs of OpenMP's places. None, unless the environment pins its threads.
std::vector<int> pinned_cpus();

// Puts these in place of the pinned CPUs, in a forked process that has started no thread yet.
void confine(const std::vector<int>& cpus);

// Ends the calling thread's workers. It starts new ones when it next has parts to offer.
void dismiss_workers();

}  // namespace fusion
