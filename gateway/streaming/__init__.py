"""Turns the workers' tokens into the deltas that a client reads.

`generation` is a request's output stream. It passes each worker update to `output_processor`, which
detokenizes and parses the tokens, and uses `stops` to find stop strings. `flow_control` pauses a request, and
`progress` reports on a long prefill. For streams that a client can resume after a disconnect, `journal` keeps
the tokens in Redis, `journal_cipher` encrypts them, and `positions` tracks what the client already has.
"""
