"""Holds what all services share. Nothing here imports torch.

- `settings` declares the flags, and `errors` the failures that a user can fix.
- `mesh` connects the services, `telemetry` reports on them, and `host` describes the local machine.
- `hub` fetches a model, `architectures` describes it, and `tokenizer`, `chat` and `images` prepare its input.
- `sampling_params` and `key_file` define a request's sampling parameters and the file of API keys.
- `tasks`, `cancellation` and `text` are small helpers for asyncio and for decoding bytes.
"""
