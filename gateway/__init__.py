"""Internal: the front door, over gRPC and OpenAI-style REST."""
