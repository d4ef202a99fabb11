"""Implements the REST server, and what the OpenAI and Anthropic formats have in common.

`protocol` parses HTTP, and `browser_guard` blocks cross-site requests. `app` and `admin_routes` define the
routes. A route checks the API key with `auth`, reads the body with `reading`, and validates the body with the
base classes in `body` and `options`. `responding` runs the generation and sends the output, which the classes
in `reply` encode. `errors` builds error responses.
"""
