"""Implements the gateway's public APIs: their wire formats and the servers that speak them.

Each API converts a client's request to a `gateway.requests.request.GenerationRequest`, and converts the
generation's deltas back to its own replies.

- `openai` and `anthropic` hold the REST formats. In each, `bodies` parses requests, `schemas` declares the
  replies, and `replies` builds them.
- `http` holds the REST server, its routes, and the base classes that those formats share.
- `grpc` holds the gRPC server and the conversions for inference.proto.
"""
