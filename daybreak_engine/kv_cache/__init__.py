"""Allocates the memory of the KV cache, and copies blocks and recurrent state in and out of it.

`pools` defines the stored format and the CPU's layout, and `device_pools` the accelerators' layout.
`mapped_pools` and `latent_file` keep sparse attention's latents in a file. `capacity` chooses the cache's
size, using `memory_claims` to see the host's other workers.

Which request uses which page is decided in `scheduler.kv_cache_manager`.
"""
