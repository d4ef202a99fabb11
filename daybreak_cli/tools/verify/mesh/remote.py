"""`daybreak verify --url`."""

import asyncio
import secrets
from pathlib import Path

from daybreak_cli.tools.verify.mesh.admin_client import ROLES, Mesh
from daybreak_cli.tools.verify.mesh.checks import check_against, check_mesh
from daybreak_cli.tools.verify.report import Report
from daybreak_core.errors import SetupError


def verify_url(report: Report, url: str, api_key: str | None, model: str | None, path: Path | None) -> None:
    """`path` is a golden file's."""
    golden = None
    if path:  # Only this needs torch.
        from daybreak_cli.tools.verify.model.golden import read_golden
        from daybreak_cli.tools.verify.model.tolerances import LOGIT_TOLERANCES

        golden = read_golden(path)

    async def run() -> None:
        async with Mesh(url, api_key, model) as mesh:
            with mesh.explained(
                "show its workers", "Give --url a Daybreak gateway, and --api-key an admin key"
            ):
                card, workers = await mesh.find_model(), await mesh.services(*ROLES)
            if not card:
                raise SetupError(
                    f"{url} does not serve {model}. Give its name in the API, or leave MODEL out."
                )
            report.facts |= {"model": card["id"], "workers": ", ".join(worker["id"] for worker in workers)}
            revisions = sorted({worker["revision"] for worker in workers})
            for revision in revisions or [None]:  # Their replies differ, as they should.
                if revisions[1:]:
                    mesh.only = [worker["id"] for worker in workers if worker["revision"] == revision]
                name = f"Revision {revision}" if revisions[1:] else "Live mesh"
                with report.stage(name) as stage, mesh.explained("answer", "See the gateway's log"):
                    if golden:  # The mesh's scheme is not known here.
                        await check_against(stage, mesh, golden, max(LOGIT_TOLERANCES.values()))
                    await check_mesh(stage, mesh, secrets.randbits(32))

    asyncio.run(run())
