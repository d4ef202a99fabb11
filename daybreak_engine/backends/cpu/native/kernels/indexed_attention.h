// Sparse attention in one pass: index scores, top-k, and attention over the chosen rows.
//
// A block of queries goes through all three with no barrier between them. Threads take the
// work in one order, in which a block's attention comes a little after its scans. So a thread only
// ever waits for scans that other threads are in the middle of.
#pragma once

#include <thread>

#include "kernels/indexer_topk.h"
#include "kernels/latent_attention.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const IndexedAttention& op, Machine& machine) {
  struct Item {
    int32_t block, part;
    bool is_scan;
  };
  TopkSelector selector(op.indexer_topk, machine);
  const LatentSpaces spaces(op.attention, machine);
  const int32_t threads = machine.pool.threads(), blocks = selector.block_count();
  const int32_t heads = op.attention.queries.heads, per_task = queries_per_task(op.attention, machine),
                per_row = ceil_div(heads, per_task);

  Item* const items = machine.scratch<Item>(selector.span_count() + op.indexer_topk.out.rows * per_row);
  int64_t count = 0;
  for (int32_t ahead = 0; ahead < blocks + threads; ++ahead) {
    for (int32_t span = 0; ahead < blocks && span < selector.block(ahead).spans; ++span)
      items[count++] = {ahead, span, true};
    if (ahead < threads) continue;
    const auto& block = selector.block(ahead - threads);
    for (int32_t part = block.first_row * per_row; part < block.end_row * per_row; ++part)
      items[count++] = {ahead - threads, part, false};
  }

  std::atomic<int64_t> next{0};
  machine.pool.run(std::min<int64_t>(threads, count), [&](int64_t, int thread) {
    for (int64_t i; (i = next++) < count;) {
      const Item item = items[i];
      if (item.is_scan) {
        selector.scan(item.block, item.part, thread);
        continue;
      }
      const auto& block = selector.block(item.block);
      while (!block.is_listed) std::this_thread::yield();
      const int32_t row = item.part / per_row, first = row * heads + item.part % per_row * per_task;
      attend(op.attention, {block.sequence, first, std::min((row + 1) * heads, first + per_task)},
             spaces[thread]);
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
