"""Gives the client commands a real gateway to call."""

from tests.gateway.conftest import folder, full_mesh, mesh, shared_redis

__all__ = ["folder", "full_mesh", "mesh", "shared_redis"]
