"""Defines the REST routes that need an admin key: /metrics, and the /admin routes that the CLI calls."""

import asyncio
from typing import Literal

import grpc
from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.exceptions import HTTPException

from daybreak.v1.admin_pb2 import DrainRequest
from daybreak.v1.admin_pb2_grpc import AdminStub
from daybreak_core.errors import RequestError
from daybreak_core.host.socket_owner import is_own_user_or_root
from daybreak_core.mesh.addresses import is_loopback
from daybreak_core.mesh.join_file import JoinFileWriter
from daybreak_core.settings import Settings
from daybreak_core.telemetry.metrics import CONTENT_TYPE, exposition
from gateway.api.http.body import Body
from gateway.api.http.encoding import json_response
from gateway.api.http.reading import read_body
from gateway.api_servers.messages import Scrape
from gateway.core import Gateway
from gateway.errors import NotFoundError, UnavailableError, quoted


class DrainBody(Body):
    """Names the service to drain."""

    id: str


class RolloutBody(Body):
    """Holds an /admin/rollout request: one step in moving a model's traffic to a new revision (version).

    `id` identifies the rollout. The step `begin` makes `revision` the canary, and `force` switches all
    traffic to it at once. `hold` keeps the rollout alive and sends the fraction `share` of new conversations
    to the canary. `promote` and `roll_back` end the canary phase.
    """

    step: Literal["begin", "force", "hold", "promote", "roll_back"]
    id: str = Field(pattern="^[0-9a-f]{16}$")
    model: str | None = None
    revision: str
    share: float = Field(default=0, ge=0, lt=1)


def operator_routes(gateway: Gateway, settings: Settings) -> APIRouter:
    """Return the router for /metrics and the /admin routes. The caller must restrict it to admin keys."""
    routes, join_files = APIRouter(), JoinFileWriter(settings)

    async def check_may_change(request: Request) -> None:
        """Guard the admin routes that change the deployment, on a gateway that has no API keys.

        Raises HTTP 403 unless the client runs on this host, as root or as the user who runs the gateway, and
        sends no `X-Forwarded-For` header. Does nothing if the gateway has keys, since the admin key has then
        been checked.
        """
        if not gateway.keyring.is_open:
            return
        client, server = request.scope["client"], request.scope["server"]
        # Uvicorn takes the client's address from this header, in which a local user can write anything.
        is_local = is_loopback(client[0]) and "x-forwarded-for" not in request.headers
        if not (is_local and await asyncio.to_thread(is_own_user_or_root, client, server)):
            raise HTTPException(
                403,
                "Without keys, only the gateway's own user, or root, may change the mesh, from this host. "
                "Run the command as that user, or start the gateway with --api-key.",
            )

    @routes.get("/metrics")
    async def metrics() -> Response:
        if gateway.coordinator:
            return Response(await gateway.coordinator.link.call(Scrape()), media_type=CONTENT_TYPE)
        return Response(exposition(await gateway.node.series()), media_type=CONTENT_TYPE)

    @routes.get("/admin/status")
    async def status() -> Response:
        """Return the state of every service and model. Internal: use `daybreak status --json`."""
        return json_response(
            {"services": await gateway.node.mesh_status(), "models": gateway.catalog.describe()}
        )

    @routes.post("/admin/drain")
    async def drain(request: Request) -> Response:
        """Tell one service to finish or migrate its requests and exit. Internal: use `daybreak drain`."""
        await check_may_change(request)
        node, name = gateway.node, DrainBody.parse(await read_body(request, None)).id
        member = node.members.find(name)
        if member is None:
            raise NotFoundError(f"There is no service {quoted(name)}. `daybreak status` lists their ids.")
        if not node.members.reaches(member):
            raise UnavailableError(
                f"{name} is in a zone that this one does not call. Drain it at its own gateway."
            )
        try:
            await AdminStub(node.channels.get(member.address)).Drain(DrainRequest(id=name), timeout=5)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(
                f"{name} is not ready, or does not answer. Stop its process instead."
            ) from error
        return json_response({"is_this_gateway": name == node.members.me.service_id})

    @routes.post("/admin/rollout")
    async def rollout(request: Request) -> Response:
        """Start, adjust, promote or roll back a model's canary rollout, and return the rollout's state.

        Internal: use `daybreak rollout`.
        """
        await check_may_change(request)
        body, rollouts = RolloutBody.parse(await read_body(request, None)), gateway.rollouts
        if not body.model and len(names := gateway.catalog.model_names()) > 1:
            raise RequestError(f"Several models are served here. Give --model one of: {', '.join(names)}.")
        model = gateway.catalog.model_named(body.model)
        if body.step in ("begin", "force"):
            await rollouts.begin(model, body.id, body.revision, force=body.step == "force")
        elif body.step == "hold":
            await rollouts.hold(model, body.id, body.share)
        else:
            await rollouts.end(model, body.id, promote=body.step == "promote")
        return json_response(await rollouts.report(model, body.id))

    @routes.post("/admin/join-file")
    async def write_join_file(request: Request) -> Response:
        """Write the secrets that a new worker needs to a short-lived private file, and return its path.

        Internal: use `daybreak serve --join`.
        """
        await check_may_change(request)
        if settings.role:
            raise RequestError(
                "That gateway was started with --role. Start workers with --role and --redis too."
            )
        return json_response({"path": join_files.write()})

    return routes
