"""Deals with the local machine: its resource limits, and what is private to the current user.

- `resources` reads the CPU and memory limits of the process's cgroup.
- `state_dir` keeps files across restarts, with the modes of `private_files`. `generated_secrets` stores the
  default mesh token and API key there.
- `socket_owner` finds which local user is behind a loopback connection.
"""
