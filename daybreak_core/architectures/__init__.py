"""Internal: what a model is, without torch: config, state, chat format and image layout."""
