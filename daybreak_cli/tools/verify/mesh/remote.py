"""Implements `daybreak verify --url`, which checks a deployment that is already running."""

import asyncio
import secrets
from pathlib import Path

from daybreak_cli.tools.verify.mesh.admin_client import ROLES, MeshClient
from daybreak_cli.tools.verify.mesh.checks import check_against_golden, check_mesh
from daybreak_cli.tools.verify.report import VerifyReport
from daybreak_core.errors import SetupError


def verify_url(
    report: VerifyReport, url: str, api_key: str | None, model: str | None, path: Path | None
) -> None:
    """Check that the deployment at `url` gives the same replies regardless of caching, batching and routing.

    A `model` of None means the first one that the gateway lists. Each revision that has a ready worker is
    checked separately. If `path` names a file of reference outputs (`--golden`), prompt logprobs are also
    compared with that file. The results are recorded in `report`.
    """
    golden = None
    if path:  # Only a golden file needs torch.
        from daybreak_cli.tools.verify.model.golden import read_golden
        from daybreak_cli.tools.verify.model.tolerances import LOGIT_TOLERANCES

        golden = read_golden(path)

    async def run() -> None:
        async with MeshClient(url, api_key, model) as mesh:
            with mesh.explain_errors(
                "show its workers", "Give --url a Daybreak gateway, and --api-key an admin key"
            ):
                card, workers = await mesh.find_model(), await mesh.services(*ROLES)
            if not card:
                raise SetupError(
                    f"{url} does not serve {model}. Give its name in the API, or leave MODEL out."
                )
            report.facts |= {"model": card["id"], "workers": ", ".join(worker["id"] for worker in workers)}
            revisions = sorted({worker["revision"] for worker in workers})
            for revision in revisions or [None]:  # Revisions may differ, so each is checked by itself.
                if revisions[1:]:
                    mesh.worker_ids = [worker["id"] for worker in workers if worker["revision"] == revision]
                name = f"Revision {revision}" if revisions[1:] else "Live mesh"
                with report.stage(name) as stage, mesh.explain_errors("answer", "See the gateway's log"):
                    if golden:  # The mesh's scheme is unknown here, so the widest tolerance applies.
                        await check_against_golden(stage, mesh, golden, max(LOGIT_TOLERANCES.values()))
                    await check_mesh(stage, mesh, secrets.randbits(32))

    asyncio.run(run())
