"""Provides service discovery, authenticated gRPC and graceful shutdown for Daybreak's services.

The mesh is the set of services (gateways, workers, KV store nodes) that find each other through one Redis. It
is not a device mesh. A member is one service in the mesh.

Start at `node`, whose `join` gives a service its `Node`. A node combines:

- `membership`, the live services as recorded in Redis (`redis_client`). Their records also carry each
  model's `traffic_split`.
- `rpc`, the internal gRPC server and channels, with `tls` for certificates and `grpcio_patch` for a leak.
  `outbox` batches the messages of a stream that many requests share, and `flow_control` bounds its backlog.
- `shutdown`, the request to drain, and `bandwidth_probe`, which measures the link to a peer.

`addresses`, `zones` and `allowed_hosts` check where a service may listen, whom it may call, and by which
names it may be called. `join_file` passes a mesh's secrets to `daybreak serve --join`.
"""
