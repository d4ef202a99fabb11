"""Internal: the service that generates replies."""
