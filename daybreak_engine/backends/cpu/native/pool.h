// Declares the work-stealing thread pool that runs the kernels' parallel loops.
//
// Several services may share the same cores. So a loop never waits for a thread that has claimed none of its
// tasks, and a waiting thread sleeps after a short spin.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace daybreak {

// Returns a counter that has grown since the last call if any pool has finished a task since then. The
// watchdog polls it to tell a slow step from a hung one.
uint64_t progress();

// Runs one parallel loop at a time, on the calling thread and `threads - 1` helper threads.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(ranges_.size()); }

  // Calls body(task, thread) for each task, and returns when all are done. The caller is thread 0.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    dispatch(tasks, &body, [](const void* erased, int64_t task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int64_t, int);

  // Holds one thread's unclaimed tasks, [first, end). A thread takes consecutive tasks from the front of its
  // own range, so that it reads weights sequentially, and then steals from the backs of the other ranges.
  // Both bounds share one 64-bit atomic, so a claim is a single compare-and-swap.
  struct alignas(64) Range {
    std::atomic<uint64_t> bounds{0};
    // Removes one task from the front or the back into `task`. Returns false if the range is empty.
    bool claim(bool from_front, int64_t& task);
  };

  void dispatch(int64_t tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void await_loop(uint64_t seen);
  void await_helpers();

  std::vector<Range> ranges_;
  // The current loop's body. A thread reads these only after it claims a task, when they cannot change.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};  // Tasks of the current loop not yet reported done.
  alignas(64) std::atomic<uint64_t> loops_{0};      // Incremented to wake the helpers.
  std::atomic<int> sleepers_{0};
  std::atomic<bool> caller_sleeps_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_, finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace daybreak
