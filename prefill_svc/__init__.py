"""The prefill service of disaggregated serving: a gRPC front end to a `daybreak_engine.worker`."""
