"""Converts between text and token ids.

`tokenizer` defines the `Tokenizer` interface and implements it for tokenizer.json. `tokenizer_config` applies
tokenizer_config.json and related files to that implementation. `tiktoken_vocabulary` implements the interface
for Kimi models. `detokenizer` decodes incrementally, `grammar_vocabulary` presents a vocabulary to
llguidance, and `special_tokens` finds special-token strings in text.
"""
