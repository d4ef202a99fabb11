// A countdown that exits the process unless Python keeps restarting it. See watchdog.py. It runs on a
// native thread, so it works even while another thread never releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <memory>
#include <string>
#include <thread>

namespace daybreak {
namespace {

constexpr int kTicksPerSecond = 10;
constexpr int kExitStatus = 70;  // EX_SOFTWARE

[[noreturn]] void end_process(const std::string& message, int stack_dump_signal) {
  // Writing to a full pipe blocks, so the report has its own thread and cannot prevent the exit.
  std::thread([&] {
    if (write(STDERR_FILENO, message.data(), message.size()) >= 0) std::raise(stack_dump_signal);
    _exit(kExitStatus);
  }).detach();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  _exit(kExitStatus);
}

class Countdown {
 public:
  Countdown(double seconds, const std::string& message, int stack_dump_signal) {
    // The thread counts short sleeps instead of reading a clock. A process that was stopped or
    // suspended, for however long, therefore loses only one tick.
    std::thread([state = state_, seconds, message, stack_dump_signal] {
      while (!state->cancelled) {
        if (state->ticks++ > seconds * kTicksPerSecond) end_process(message, stack_dump_signal);
        std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
      }
    }).detach();
  }
  ~Countdown() { cancel(); }

  void restart() { state_->ticks = 0; }
  void cancel() { state_->cancelled = true; }

 private:
  struct State {
    std::atomic<int64_t> ticks{0};
    std::atomic<bool> cancelled{false};
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();  // Shared with the detached thread.
};

}  // namespace

NB_MODULE(_watchdog, module) {
  nanobind::class_<Countdown>(module, "Countdown")
      .def(nanobind::init<double, const std::string&, int>())
      .def("restart", &Countdown::restart)
      .def("cancel", &Countdown::cancel);
}

}  // namespace daybreak
