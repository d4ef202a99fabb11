"""Implements OpenAI's chat completions and completions, and vLLM's /tokenize and /detokenize.

`bodies` parses requests, with the chat messages and tools in `messages`. `schemas` declares the replies, and
`replies` builds them from a generation's deltas.
"""
