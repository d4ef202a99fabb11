// Threads that share a loop. Several services may share the cores, so a loop never waits for a
// thread that holds none of its tasks, and a thread that waits sleeps after a short spin.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace daybreak {

// Returns a number that has grown if any pool has finished a task since the last call.
uint64_t progress();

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

  // Each thread starts on a run of its own, so that it reads weights in one long stream, and then
  // takes from the ends of the others'. One word holds both bounds, so a claim is one exchange.
  struct alignas(64) Range {
    std::atomic<uint64_t> bounds{0};
    bool claim(bool from_front, int64_t& task);
  };

  void dispatch(int64_t tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void await_loop(uint64_t seen);
  void await_helpers();

  std::vector<Range> ranges_;
  // Only read by a thread that holds a task, when they cannot change.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<uint64_t> loops_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> caller_sleeps_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_, finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace daybreak
