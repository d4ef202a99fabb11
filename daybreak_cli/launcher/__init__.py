"""Starts and supervises the processes of `daybreak serve` on one host.

In the order in which they run:

- `configuration` builds `Settings` from what the user gave, by the `flags` derived from its fields.
- `startup` checks the settings and fetches the model.
- `supervisor` starts a process for each service, and a `private_redis` if none is given. With --role, it is
  skipped.
- `service` is the main function of one service's process, whose allocators `memory` tunes.
"""
