// Runs operators with one instruction set, one thread pool and one scratch space.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "operators.h"
#include "pool.h"

namespace daybreak {

struct Graph {
  std::vector<Operator> operators;
};

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets();

class Machine {
 public:
  Machine(int threads, const std::string& instruction_set);

  void run(const Operator& op);

  // Uninitialized memory that lasts until the operator ends. Not for use inside a parallel loop.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  Pool pool;
  Graph* capturing = nullptr;  // While set, operators are added to it as they run.

 private:
  struct Buffer {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
    size_t bytes = 0;
  };

  void* scratch_bytes(size_t bytes);

  void (*execute_)(const Operator&, Machine&) = nullptr;
  std::vector<Buffer> buffers_;
  size_t buffers_in_use_ = 0;
};

}  // namespace daybreak
