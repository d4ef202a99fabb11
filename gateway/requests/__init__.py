"""Validates a request and prepares it for the workers, whichever API it came through.

- `request` defines the parsed request, checks its values and fills in the sampling defaults.
- `limits`, `json_limits` and `embedded_json` bound the size of what a client may send.
- `chat_rules` validates a chat's messages and tools.
- `prompts` renders and tokenizes prompts, with `prompt_length` to reject long ones early and `image_urls`
  to load their images.
- `input_processor` is the entry point that turns a request into prompts and choices for one revision.
- `output_plan` decides how the output is parsed and constrained. `grammars` and `grammar_process` compile
  its grammar, and `constraints` holds the large sampling settings that all choices share.
"""
