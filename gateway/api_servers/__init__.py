"""Runs one gateway as several processes on one REST port and one gRPC port, for `--api-server-count`.

Each API server is a process with a whole `Gateway` and its own connections to the workers, so no request body
or token passes between processes. Their parent, the coordinator, is the gateway that the mesh and operators
see. It keeps whatever must exist only once. With the default of one process, none of this runs.

- `coordinator` is the parent's main function. It restarts API servers, runs the `queues`, and adds up the API
  servers' metrics in `merged_metrics`.
- `client` is an API server's side of the coordinator, and `remote_queue` its side of one queue.
- `link` carries the `messages` between the two.
- `counts` holds the numbers that are read too often for a message, in shared memory.
- `records` holds the tables that seldom change, of which each process has a copy.
"""
