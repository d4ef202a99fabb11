"""Internal: block keys, the Redis index, tiers, transfer and the store node. Bytes only, no torch."""
