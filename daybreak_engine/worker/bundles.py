"""Serves the model's bundle (config, tokenizer and chat template), so gateways need no model folder."""

from collections.abc import AsyncIterator

from daybreak.v1.revision_pb2 import FetchBundleRequest, FetchBundleResponse
from daybreak.v1.revision_pb2_grpc import BundlesServicer, add_BundlesServicer_to_server
from daybreak_core.hub.bundle import Bundle, bundle_digest
from daybreak_core.mesh.node import Node

PIECE_BYTES = 2**20


def serve_bundle(node: Node, bundle: Bundle) -> None:
    """Serve `bundle` on the node's gRPC server, and announce its digest to the mesh.

    Call this before the node starts. The bundle is kept in memory, because its folder may get a newer
    revision.
    """
    add_BundlesServicer_to_server(_Servicer(bundle), node.server)
    node.members.describe(bundle=bundle_digest(bundle))


class _Servicer(BundlesServicer):
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    async def FetchBundle(
        self, request: FetchBundleRequest, context: object
    ) -> AsyncIterator[FetchBundleResponse]:
        for name, data in self._bundle.items():
            for start in range(0, max(len(data), 1), PIECE_BYTES):
                yield FetchBundleResponse(name=name, data=data[start : start + PIECE_BYTES])
