"""Measures prefix caching and KV transfer: the cache's tiers, its hit rate, replication and bandwidth."""
