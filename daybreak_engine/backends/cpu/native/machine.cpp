// Implements Machine: detecting the processor's instruction sets, dispatching each operator to the chosen
// set's kernels, and reusing scratch buffers from one operator to the next.
#include "machine.h"

#include <new>
#include <stdexcept>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace daybreak {

// Each file in isa/ compiles all of kernels/ into its own namespace, with `execute` as the entry point.
namespace portable {
void execute(const Operator&, Machine&);
}
namespace avx2 {
void execute(const Operator&, Machine&);
}
namespace vnni {
void execute(const Operator&, Machine&);
}
namespace neon {
void execute(const Operator&, Machine&);
}

namespace {

// Names one instruction set's compiled copy of the kernels.
struct Build {
  const char* name;
  void (*execute)(const Operator&, Machine&);
};

// Returns the builds that this processor can run, fastest first.
std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#if defined(DAYBREAK_EMULATED)
  builds.push_back({"vnni", vnni::execute});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.push_back({"neon", neon::execute});
#elif defined(__aarch64__)
  builds.push_back({"neon", neon::execute});  // Every Arm Mac has the dot-product extension.
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl"))
    builds.push_back({"vnni", vnni::execute});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    builds.push_back({"avx2", avx2::execute});
#endif
  builds.push_back({"portable", portable::execute});
  return builds;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.push_back(build.name);
  return names;
}

Machine::Machine(int threads, const std::string& instruction_set) : pool(threads) {
  for (const Build& build : runnable_builds()) {
    if (instruction_set == build.name) execute_ = build.execute;
  }
  if (!execute_) throw std::invalid_argument("this processor does not run " + instruction_set);
}

void Machine::run(const Operator& op) {
  if (capturing) capturing->operators.push_back(op);
  buffers_in_use_ = 0;
  execute_(op, *this);
}

// An operator's nth request gets the nth buffer, which grows as needed and never shrinks.
void* Machine::scratch_bytes(size_t bytes) {
  if (buffers_in_use_ == buffers_.size()) buffers_.emplace_back();
  Buffer& buffer = buffers_[buffers_in_use_++];
  if (bytes > buffer.bytes) {
    const size_t grown = (bytes + bytes / 2 + 63) / 64 * 64;
    void* memory = std::aligned_alloc(64, grown);
    if (!memory) throw std::bad_alloc();
    buffer.memory.reset(memory);
    buffer.bytes = grown;
  }
  return buffer.memory.get();
}

}  // namespace daybreak
