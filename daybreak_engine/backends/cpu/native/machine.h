// Declares Machine, which runs operators with one instruction set's kernels, and Graph, which stores them for
// replay.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "operators.h"
#include "pool.h"

namespace daybreak {

// Holds the operators of a captured step, in the order in which they ran.
struct Graph {
  std::vector<Operator> operators;
};

// Returns the names of the instruction sets that this processor supports, fastest first.
std::vector<std::string> instruction_sets();

// Runs operators one at a time, and owns the thread pool and the scratch memory that their kernels use.
class Machine {
 public:
  Machine(int threads, const std::string& instruction_set);

  // Runs `op` to completion. During a capture, also appends it to the graph.
  void run(const Operator& op);

  // Returns uninitialized, 64-byte-aligned memory for `count` values, valid until the current operator ends.
  // This is not thread-safe, so do not call it inside a parallel loop.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  Pool pool;
  Graph* capturing = nullptr;  // The graph that is being captured, or null.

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
