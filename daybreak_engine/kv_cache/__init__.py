"""Allocates the memory of the KV cache, and copies blocks and recurrent state in and out of it.

`access` defines the interface, which reads and writes batches of blocks. `pools` defines the stored format,
in which KV is transferred and offloaded, and the KV cache's layout on the CPU. `device_pools` defines the
layout on accelerators. `mapped_pools` and `latent_file` keep sparse attention's latents in a file. `capacity`
chooses the cache's size, using `memory_claims` to see the host's other workers.

Which request uses which page is decided in `scheduler.kv_cache_manager`.
"""
