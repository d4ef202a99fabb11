"""Implements the wire formats of OpenAI's APIs.

`completions` has chat completions, completions and the tokenizer routes, and `responses` has the Responses
API. `response_format` parses requests for structured output, and `schemas` declares errors and the model
list.
"""
