"""Turns a chat into prompt tokens, and a model's output back into reasoning, text and tool calls.

`messages` defines a chat and the `ChatFormat` interface. `template` implements that interface with a model's
Jinja chat template: `template_files` finds the template, `jinja_sandbox` compiles it, `template_probe` finds
out what it supports, `rewrites` works around the rest, and `template_renderer` runs it. `kimi` implements the
interface for models that ship no template. `parsers` handles the model's output.
"""
