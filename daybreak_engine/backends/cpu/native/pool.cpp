// Implements the work-stealing thread pool that pool.h describes.
#include "pool.h"

#include <chrono>

namespace daybreak {
namespace {

// How long a thread spins before it sleeps. This is longer than the serial gaps within a step, and much
// shorter than a step.
constexpr auto kSpinTime = std::chrono::microseconds(200);

// Polls `condition` for a microsecond or two, and then yields the core once. Returns whether it became true.
template <class Condition>
bool spin_briefly(const Condition& condition) {
  for (int spin = 0; spin < 64; ++spin) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return condition();
}

// Polls `condition` for up to kSpinTime, and returns whether it became true.
template <class Condition>
bool spin_until(const Condition& condition) {
  if (condition()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (spin_briefly(condition)) return true;
  }
  return false;
}

// Whether a task has finished since `progress` was last called. Unlike a counter, a flag is written only
// about once for each poll, so the threads do not contend for its cache line.
alignas(64) std::atomic<bool> task_finished{false};

void record_progress() {
  if (!task_finished.load(std::memory_order_relaxed)) task_finished = true;
}

}  // namespace

uint64_t progress() {
  static std::atomic<uint64_t> count{0};
  return count += task_finished.exchange(false);
}

Pool::Pool(int threads) : ranges_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::serve, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++loops_;
  }
  wake_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

bool Pool::Range::claim(bool from_front, int64_t& task) {
  uint64_t seen = bounds.load();
  while (true) {
    const uint32_t first = seen >> 32, end = static_cast<uint32_t>(seen);
    if (first == end) return false;
    task = from_front ? first : end - 1;
    if (bounds.compare_exchange_weak(seen, from_front ? seen + (uint64_t{1} << 32) : seen - 1)) return true;
  }
}

// Divides the tasks evenly among the threads' ranges, wakes the helpers, and works until all tasks are done.
void Pool::dispatch(int64_t tasks, const void* body, Call call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) {
      call(body, task, 0);
      record_progress();
    }
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_ = tasks;
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t first = tasks * thread / threads(), end = tasks * (thread + 1) / threads();
    ranges_[thread].bounds = first << 32 | end;
  }
  ++loops_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  await_helpers();
}

// Waits until the helpers finish the tasks that they claimed. A late helper may have been preempted by
// another process, so the caller soon sleeps, which frees a core for that helper.
void Pool::await_helpers() {
  const auto finished = [&] { return unfinished_ == 0; };
  if (spin_until(finished)) return;
  std::unique_lock lock(mutex_);
  caller_sleeps_ = true;
  finished_.wait(lock, finished);
  caller_sleeps_ = false;
}

// Runs tasks from this thread's range and then from the others', until none is left to claim.
void Pool::work(int thread) {
  int64_t done = 0, task;
  for (int offset = 0; offset < threads(); ++offset) {
    Range& range = ranges_[(thread + offset) % threads()];
    for (; range.claim(offset == 0, task); ++done) {
      call_(body_, task, thread);
      record_progress();
    }
  }
  if (done && (unfinished_ -= done) == 0 && caller_sleeps_) {
    std::lock_guard lock(mutex_);
    finished_.notify_one();
  }
}

// Runs a helper thread's main loop.
void Pool::serve(int thread) {
  while (true) {
    const uint64_t seen = loops_;
    if (stopping_) return;
    work(thread);
    await_loop(seen);
  }
}

// Waits until a loop later than number `seen` starts, or the pool stops.
void Pool::await_loop(uint64_t seen) {
  const auto started = [&] { return loops_ != seen; };
  if (spin_until(started)) return;
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, started);
  --sleepers_;
}

}  // namespace daybreak
