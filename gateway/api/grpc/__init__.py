"""Implements the public gRPC API.

`server` implements the RPC methods. `limits` checks the size of a serialized request and parses it.
`messages` converts between protobuf messages and the gateway's own types.
"""
