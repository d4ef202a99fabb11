"""Decides which requests run in each step, and which KV cache pages they use. Nothing here imports torch.

- `request` defines a request's inputs, status and progress.
- `scheduler` admits and preempts requests, and divides each step's token budget.
- `kv_cache_manager` allocates pages and does prefix caching, on top of the free lists in `page_pool`.
- `step_builder` turns the scheduler's choice into a step, and adds the drafts of `ngram_proposer`.
- `structured_output` computes grammar bitmasks.
- `step` is the interface to the model runner.
"""
