"""Implements the vision service, which runs a model's vision encoder and gives embeddings to workers.

`service` implements the gRPC calls. It looks for an image's embeddings in memory (`cache`), then in the
shared KV store (`stored`), and otherwise encodes the image (`batcher`).
"""
