"""Implements the gateway, the API server that turns REST and gRPC requests into calls to workers.

The package is internal, and imports no torch. A request passes through it in this order:

1. `api/` authenticates and parses the request, and builds its `context.RequestContext`.
2. `core.Gateway.generate` picks a revision (`revisions/`), admits the request (`admission/`), and tokenizes
   its prompts (`requests/`).
3. `runner.RequestRunner` runs one coroutine for each choice, which waits for a running slot and then streams
   updates from the workers (`routing/`).
4. `streaming/` turns the updates into deltas of text, which `api/` encodes and sends.

`service.serve` starts the process, on the public ports that `ports` protects. `api_servers/` runs several
such processes as one gateway. `observability/` holds the metrics and traces, and `console/` the web UI.
"""
