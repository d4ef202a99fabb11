"""Puts an engine on the mesh, as a prefill or decode worker.

`serving` starts the process and builds a `worker.Worker`, which serves each request. The worker reads the
request with `shared_inputs`, `messages` and `structured_output`, and gets its cached state through
`kv_transfer/` and its images through `embeddings`. `engine_loop` steps the engine on a `model_thread`.

`drain` migrates requests before a shutdown, `prefill_rate` measures speed for routing, and `bundles` gives
gateways the tokenizer.
"""
