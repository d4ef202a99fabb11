"""Internal: scheduler, pages, runner and models. No network."""
