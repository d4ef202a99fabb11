"""Converts between text and token ids.

`tokenizer` defines the `Tokenizer` interface and implements it for tokenizer.json, to which
`tokenizer_config` applies the files beside it. `tiktoken_vocabulary` implements it for Kimi models.
`detokenizer` decodes incrementally, `grammar_vocabulary` presents a vocabulary to llguidance, and
`special_tokens` finds special-token strings in text.
"""
