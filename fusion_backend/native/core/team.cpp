#include "core/team.h"

#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <deque>
#include <memory>
#include <thread>
#include <utility>

#include "core/operand.h"

namespace fusion {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A worker spins through a plan's serial steps, and from one call to the next in a loop.
constexpr auto kWorkerSpin = 500us;
// A caller that sleeps frees its core for a worker that has lost its own.
constexpr auto kCallerSpin = 200us;
constexpr auto kSpinWithoutYielding = 10us;

using Word = std::atomic<int>;

void sleep_while(Word& word, int value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

void wake(Word& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

// Returns whether the condition came to hold in time.
template <class Condition>
bool spin_until(const Condition& holds, Clock::duration limit, bool yields) {
  if (holds()) return true;
  const auto start = Clock::now();
  while (true) {
    for (int i = 0; i < 32; ++i) {
      if (holds()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    const auto spent = Clock::now() - start;
    if (spent > limit) return false;
    if (yields && spent > kSpinWithoutYielding) sched_yield();
  }
}

std::vector<int> confinement;  // which is set before this process starts a thread

// A new thread inherits the one core to which OpenMP has pinned its parent, or gets a place there.
void allow_pinned_cpus(pthread_t thread) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int cpu : pinned_cpus()) CPU_SET(cpu, &cpus);
  if (CPU_COUNT(&cpus) > 0) pthread_setaffinity_np(thread, sizeof cpus, &cpus);
}

class Team {
 public:
  ~Team() {
    is_ending_ = true;
    wake_sleepers();
    for (Worker& worker : workers_) worker.thread.join();
  }

  void run(int parts, void (*run)(const void*, int), const void* context) {
    hire(parts - 1);
    const int offered = std::min<int>(parts - 1, workers_.size());
    run_ = run;
    context_ = context;
    for (int i = 0; i < offered; ++i) workers_[i].state = kOffered;
    if (sleepers_ > 0) wake_sleepers();

    run(context, 0);
    for (int part = 1; part < parts; ++part) {
      if (part > offered || change(workers_[part - 1].state, kOffered, kIdle)) run(context, part);
    }
    for (int i = 0; i < offered; ++i) {
      Word& state = workers_[i].state;
      if (spin_until([&] { return state == kIdle; }, kCallerSpin, false)) continue;
      change(state, kRunning, kAwaited);
      while (state != kIdle) sleep_while(state, kAwaited);
    }
  }

 private:
  enum { kIdle, kOffered, kRunning, kAwaited };
  struct alignas(kCacheLine) Worker {
    Word state{kIdle};
    std::thread thread;
  };

  static bool change(Word& state, int from, int to) {
    return state == from && state.compare_exchange_strong(from, to);
  }

  // A thread that cannot be started leaves its parts to the caller.
  void hire(int count) {
    if (std::ssize(workers_) >= count) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      while (std::ssize(workers_) < count) {
        Worker& worker = workers_.emplace_back();
        worker.thread = std::thread(&Team::work, this, std::ref(worker.state), workers_.size());
        allow_pinned_cpus(worker.thread.native_handle());
      }
    } catch (const std::exception&) {
      if (!workers_.empty() && !workers_.back().thread.joinable()) workers_.pop_back();
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  void wake_sleepers() {
    ++alarm_;
    wake(alarm_);
  }

  void work(Word& state, int part) {
    const auto is_wanted = [&] { return state == kOffered || is_ending_; };
    while (!is_ending_) {
      if (!spin_until(is_wanted, kWorkerSpin, true)) {
        const int alarm = alarm_;
        ++sleepers_;
        if (!is_wanted()) sleep_while(alarm_, alarm);
        --sleepers_;
      }
      if (!change(state, kOffered, kRunning)) continue;
      run_(context_, part);
      if (state.exchange(kIdle) == kAwaited) wake(state);
    }
  }

  std::deque<Worker> workers_;
  void (*run_)(const void*, int) = nullptr;
  const void* context_ = nullptr;
  alignas(kCacheLine) Word alarm_{0}, sleepers_{0};
  std::atomic<bool> is_ending_{false};
};

thread_local std::unique_ptr<Team> team;
thread_local bool is_on_openmp = false;

// A region that takes this long has waited for a time slice of the scheduler.
constexpr auto kStall = 1ms;
constexpr Clock::duration kShortestRest = 1s, kLongestRest = 32s;
std::atomic<Clock::time_point> rests_until;
std::atomic<Clock::duration> rest{kShortestRest};

bool empty_region_stalls(int threads) {
  // Threads that do not spin leave their cores to one another.
  static const char* const policy = std::getenv("OMP_WAIT_POLICY");
  if (threads == 1 || (policy && strcasecmp(policy, "passive") == 0)) return false;
  const auto start = Clock::now();
#pragma omp parallel num_threads(threads)
  asm volatile("");
  return Clock::now() - start > kStall;
}

}  // namespace

void run_parts(int parts, void (*run)(const void*, int), const void* context) {
  if (is_on_openmp) {
    // All threads join even if some get nothing, as libgomp ends those that a team leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(parts)
    for (int part = 0; part < parts; ++part) run(context, part);
    return;
  }
  if (!team) team = std::make_unique<Team>();
  team->run(parts, run, context);
}

OnOpenMp::OnOpenMp(int threads) : threads_(threads), began_late_(empty_region_stalls(threads)) {
  is_on_openmp = threads > 1;
  thread_local int confined_threads = 0;
  if (!confinement.empty() && std::exchange(confined_threads, threads) != threads) {
    run_parts(threads, [](const void*, int) { allow_pinned_cpus(pthread_self()); }, nullptr);
  }
}

// One late region can be chance. One at each end of a call shows that a core is taken.
OnOpenMp::~OnOpenMp() {
  is_on_openmp = false;
  if (!began_late_ || !empty_region_stalls(threads_)) return;
  const bool is_again = Clock::now() < rests_until.load() + kLongestRest;
  rest = is_again ? std::min(2 * rest.load(), kLongestRest) : kShortestRest;
  rests_until = Clock::now() + rest.load();
}

bool openmp_stalls() { return Clock::now() < rests_until.load(); }

std::vector<int> pinned_cpus() {
  if (!confinement.empty()) return confinement;
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t known = cpus.size();
    cpus.resize(known + omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, cpus.data() + known);
  }
  return cpus;
}

void confine(const std::vector<int>& cpus) {
  confinement = cpus;
  allow_pinned_cpus(pthread_self());
}

void dismiss_workers() { team.reset(); }

}  // namespace fusion
