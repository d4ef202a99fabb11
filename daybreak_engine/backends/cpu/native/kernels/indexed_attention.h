// Implements sparse attention in one parallel loop: the indexer's scores, its top-k, and MLA attention over
// the selected positions. The arithmetic is that of indexer_topk.h and latent_attention.h.
//
// There is no barrier between the stages. Threads take work items from one ordered queue, in which a block of
// rows has its attention items a few blocks after its indexer scans. So a thread only ever waits for scans
// that other threads are already running.
#pragma once

#include <thread>

#include "kernels/indexer_topk.h"
#include "kernels/latent_attention.h"

namespace daybreak::DAYBREAK_ISA {

inline void run(const IndexedAttention& op, Machine& machine) {
  // A work item is an indexer scan of span `part` of a block, or attention for slice `part` of all the
  // queries.
  struct Item {
    int32_t block, part;
    bool is_scan;
  };
  TopkSelector selector(op.indexer_topk, machine);
  const LatentWorkspaces workspaces(op.attention, machine);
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
      while (!block.is_done) std::this_thread::yield();
      const int32_t row = item.part / per_row, first = row * heads + item.part % per_row * per_task;
      attend(op.attention, {block.sequence, first, std::min((row + 1) * heads, first + per_task)},
             workspaces[thread]);
    }
  });
}

}  // namespace daybreak::DAYBREAK_ISA
