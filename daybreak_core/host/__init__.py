"""Deals with the local machine: its resource limits, and what is private to the current user.

- `resources` reads the CPU and memory limits of the process's cgroup. `memory` tunes the process's garbage
  collector and allocator.
- `private_files` creates files that only their owner can read, and `state_dir` keeps such files across
  restarts. `generated_secrets` stores the default API key and inter-service token in that state folder.
- `socket_owner` finds which local user is behind a loopback connection.
"""
