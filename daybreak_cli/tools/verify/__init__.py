"""Internal: `daybreak verify`, which checks a model on one worker, a live mesh, or both as a release gate."""
