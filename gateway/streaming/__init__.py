"""Turns the workers' tokens into the deltas that a client reads.

`generation` is a request's output stream. It passes each update to a choice in `output_processor`, which
detokenizes, parses, and looks for `stops`. `flow_control` pauses a request, and `progress` reports on a long
prefill. For resumable streams, `journal` keeps the tokens in Redis, `journal_cipher` encrypts them, and
`positions` tracks what the client already has.
"""
