"""Lets gateways download the model's config, tokenizer and chat template from this worker.

These files are called the bundle. With them, a gateway needs no model folder of its own.
"""

from collections.abc import AsyncIterator

from daybreak.v1.revision_pb2 import FetchBundleRequest, FetchBundleResponse
from daybreak.v1.revision_pb2_grpc import BundlesServicer, add_BundlesServicer_to_server
from daybreak_core.hub.bundle import Bundle, bundle_digest
from daybreak_core.mesh.node import Node

PIECE_BYTES = 2**20


def serve_bundle(node: Node, bundle: Bundle) -> None:
    """Add the gRPC service from which gateways download the model's config, tokenizer and chat template.

    `bundle` holds those files. Its digest is added to this worker's registration in Redis, so call this
    before `node` starts. The files are served from memory, because the model's folder may be overwritten with
    a newer revision.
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
