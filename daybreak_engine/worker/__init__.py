"""Internal: an engine on the mesh: its thread, look-up, pull, publish and leases."""
