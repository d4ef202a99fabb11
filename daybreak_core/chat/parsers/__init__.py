"""Parses tool calls and reasoning out of model output, and builds structured-output grammars for them.

`formats` describes each model's markup as data, so a new tool-call format is one new entry there. `parser`
parses streamed output by such a description, reading it through `scanner`. `grammar` builds a
structured-output grammar from the same description, and `detection` picks the description that fits a chat
template. `tool_schemas` and `schema_dialects` interpret clients' JSON schemas.
"""
