"""Internal: the service that encodes images."""
