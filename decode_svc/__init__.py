"""The decode service: a gRPC front end to a `daybreak_engine.worker`, which generates output tokens.

`service` implements the calls, and `pacing` lets a CPU worker yield its cores to a prefill worker.
"""
