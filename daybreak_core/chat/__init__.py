"""Turns a chat into prompt tokens, and a model's output back into reasoning, text and tool calls.

`messages` defines a chat and the `ChatFormat` interface. `template` implements that interface with a model's
Jinja chat template. `template_files` finds the template, `jinja_sandbox` compiles it, and `template_renderer`
runs it. `template_probe` finds out which chat features the template supports, and `rewrites` emulates the
unsupported ones. `kimi` implements the interface for Kimi models that ship no template. `parsers` handles the
model's output.
"""
