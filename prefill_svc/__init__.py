"""Internal: the service that computes prompts."""
