"""Implements `daybreak eval`, which measures the quality of any OpenAI-compatible server.

`perplexity`, `retrieval`, `images` and `tasks` are the four evaluations. `run` holds what they share.
"""
