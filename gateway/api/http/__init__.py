"""Implements the REST server, and what the OpenAI and Anthropic formats have in common.

A request passes `protocol` and `browser_guard` to a route of `app` or `admin_routes`, which uses `auth` and
`reading`, and parses a `body` with the common `options`. `responding` runs the request and sends it in a
`reply` format, and `errors` shapes a failure.
"""
