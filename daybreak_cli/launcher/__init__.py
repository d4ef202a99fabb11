"""Starts and supervises the processes of `daybreak serve` on one host.

In the order in which they run:

- `configuration` builds `Settings` from the user's options, which `flags` describes.
- `startup` checks the settings and fetches the model.
- `supervisor` starts a process for each service, and `private_redis` starts a Redis server unless --redis
  names one. With --role there is only one service, so neither module is used.
- `process` runs one child process, for `supervisor` or for a gateway that has several API servers.
- `service` is the main function of one service's process.
"""
