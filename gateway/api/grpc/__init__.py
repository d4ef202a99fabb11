"""Implements the public gRPC API: `server` has the methods, `limits` parses, and `messages` converts."""
