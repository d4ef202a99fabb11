"""Serves an engine over gRPC, as a prefill or decode worker that gateways send requests to.

`serving` starts the process and builds a `worker.Worker`, which serves each request. Requests arrive and
tokens leave on one `gateway_stream` for each gateway. The worker parses a request with `shared_inputs`,
`messages` and `structured_output`. It gets cached KV through `kv_transfer/`, and image embeddings through
`embeddings`. `engine_loop` steps the engine on a `model_thread`.

`drain` migrates requests before a shutdown, `prefill_rate` measures speed for routing, and `bundles` sends
the model's config, tokenizer and chat template to gateways.
"""
