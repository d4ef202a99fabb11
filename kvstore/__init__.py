"""Internal: block keys, the Redis index and transfer. Bytes only, no torch."""
