"""Sends a request's images to vision encoder services, and keeps the embeddings available to workers.

A vision service keeps an image's embeddings for as long as the gateway leaves its `Encode` call open.
"""

import asyncio
from collections.abc import Callable, Sequence

from daybreak.v1.inference_pb2 import Image
from daybreak.v1.sequence_pb2 import ImageSpan
from daybreak.v1.vision_pb2 import EncodeRequest
from daybreak.v1.vision_pb2_grpc import VisionStub
from daybreak_core.mesh.membership import Member
from daybreak_core.tasks import discard
from gateway.observability.spans import RequestTrace
from gateway.requests.prompts import PromptImage
from gateway.routing.attempts import AttemptError, Call, classifying_failures
from gateway.routing.router import Router


class NoVisionError(Exception):
    """Signals that no vision service is usable. The choice should give up its slot and wait for one."""


class ImageHolds:
    """Encodes one request's images on vision services, and keeps the embeddings there until `release`.

    A service keeps an image's embeddings while the `Encode` call for that image stays open, so this class
    owns one open call for each image.
    """

    def __init__(
        self,
        tenant: str,
        cache_salt: bytes,
        router: Router,
        trace: RequestTrace,
        timeout: Callable[[], float | None],
        pinned: frozenset[str],
    ) -> None:
        """Start with no image encoded.

        `timeout()` returns the timeout in seconds for a new call. `pinned` has the ids of the services that
        an admin chose for the request, which are preferred while they are usable.
        """
        self._pinned, self._cache_salt = pinned, cache_salt
        self._tenant, self._router, self._trace, self._timeout = tenant, router, trace, timeout
        self._holds: dict[bytes, tuple[Member, Call]] = {}  # By digest.
        self._encoding = asyncio.Lock()  # Otherwise each choice would send its own copy of an image.

    async def encode(self, images: Sequence[PromptImage], worker: Member) -> None:
        """Concurrently encode the images that have no embeddings yet, on vision services near `worker`.

        An image whose `Encode` call has ended is encoded again, and its old service is excluded from routing
        until it answers a status call. Raises NoVisionError if a service is needed and none is usable.
        """
        async with self._encoding:
            for digest, (vision, call) in list(self._holds.items()):
                if call.done():  # The service may have died. Noticing that here saves a failed attempt.
                    self._router.exclude(vision)
                    del self._holds[digest]
            missing = {image.digest: image for image in images if image.digest not in self._holds}
            tasks = [asyncio.create_task(self._encode(i, worker)) for i in missing.values()]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    discard(task)

    def zones(self, images: Sequence[PromptImage]) -> frozenset[str]:
        """Return the zones of the vision services that currently keep embeddings of any of these images."""
        holds = (self._holds.get(image.digest) for image in images)
        return frozenset(hold[0].zone for hold in holds if hold and not hold[1].done())

    def spans(self, images: Sequence[PromptImage]) -> list[ImageSpan]:
        """Return, for each image, its place in the prompt and the address to fetch its embeddings from.

        Raises AttemptError if an image has not been encoded, or its embeddings have been given up since.
        """
        if any(image.digest not in self._holds for image in images):
            raise AttemptError("an image's vision service was lost")
        return [
            ImageSpan(
                digest=image.digest,
                offset=image.offset,
                length=image.length,
                grid=image.grid,
                source=self._holds[image.digest][0].address,
            )
            for image in images
        ]

    def calls(self, images: Sequence[PromptImage]) -> list[Call]:
        """Return the open `Encode` calls that keep these images' embeddings on vision services.

        If the caller cancels one, the next `encode` encodes that image again.
        """
        return [self._holds[image.digest][1] for image in images]

    def release(self) -> None:
        """Cancel all open `Encode` calls, so that the vision services can drop the embeddings."""
        while self._holds:
            self._holds.popitem()[1][1].cancel()

    async def _encode(self, image: PromptImage, worker: Member) -> None:
        router = self._router
        usable = router.usable("vision", worker.fingerprint)
        usable = [member for member in usable if member.id in self._pinned] or usable
        # If the worker reaches no vision service, the final plan will name a worker that does.
        vision = router.least_busy(router.nearest(usable, worker.zone) or usable)
        if vision is None:
            raise NoVisionError
        file = Image(data=image.part.data, detail=image.part.detail)
        request = EncodeRequest(
            tenant=self._tenant, cache_salt=self._cache_salt, digest=image.digest, image=file
        )
        with self._trace.during(self._trace.start_call(vision)):
            call = VisionStub(router.channel(vision)).Encode(request, timeout=self._timeout())
            try:
                with router.loads.busy(vision), classifying_failures(router, vision):
                    await call.read()
            except BaseException:
                call.cancel()
                raise
        self._holds[image.digest] = vision, call
