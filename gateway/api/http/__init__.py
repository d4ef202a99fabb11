"""Implements the REST server, and what the OpenAI and Anthropic formats have in common.

`protocol` parses HTTP and gives each route its `connection`, and `browser_guard` blocks cross-site requests.
`app` assembles the routes, which include `generation_routes` and `admin_routes`. `open_request` authenticates
and counts a request. Its body is read by `reading`, and validated by the base classes in
`body` and `options`. `responding` runs the generation and sends the output, which the classes in `reply`
encode. `errors` builds error responses.
"""
