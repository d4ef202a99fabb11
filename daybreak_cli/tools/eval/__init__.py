"""Internal: `daybreak eval`, which measures the quality of any OpenAI-compatible server."""
