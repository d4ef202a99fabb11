"""Generated from protos/daybreak/v1. Only the `inference` modules are public."""
