"""Runs `daybreak plan`: opens the model, loads the hardware profile, plans, and writes the Helm values."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daybreak_cli.tools.plan.hardware import LOCAL, load_hardware
from daybreak_cli.tools.plan.traffic import Target, Traffic
from daybreak_core.architectures.registry import open_model
from daybreak_core.errors import SetupError
from daybreak_core.hub.source import has_no_weights, missing_weights
from daybreak_core.settings import Settings

if TYPE_CHECKING:
    from daybreak_cli.tools.plan.plan import CapacityPlan


def run_plan(
    settings: Settings,
    hardware: str,
    default_lengths: tuple[int, int],
    traffic_fields: Mapping[str, Any],
    target: Target | None,
    *,
    remeasure: bool,
    helm_values: Path | None,
) -> "CapacityPlan":
    """Run `daybreak plan`, and return its predictions of the model's memory use and speed on `hardware`.

    `hardware` is a built-in hardware profile's name, a file's path, or "local" for this machine, whose cached
    measurement `remeasure` replaces. `traffic_fields` are the fields of `Traffic` that the user gave.
    `default_lengths` are the input and output lengths to use where the user gave none, shortened to fit the
    model's context. If `target` is given, a cluster is proposed too. That cluster is written to the file
    `helm_values`, if one is named. If the target is out of reach, the result's `problems` say why and no file
    is written.
    """
    model = open_model(settings)
    if not has_no_weights(settings.model):
        missing_weights(settings.model, model.commit)  # Raises for a stale index or an unsupported format.
    if "image_size" in traffic_fields and model.architecture.image_token_id is None:
        raise SetupError(f"{settings.model} takes no images. Leave out --image-size.")
    profile = load_hardware(hardware, settings, remeasure)
    # These import torch, which takes seconds, so they come after the checks.
    from daybreak_cli.tools.plan.plan import make_plan
    from daybreak_cli.tools.plan.values import write_values

    (input_len, output_len), context = default_lengths, model.max_model_len
    default = Traffic(max(1, min(input_len, context * 3 // 4)), max(1, min(output_len, context // 4)))
    plan = make_plan(settings, model, profile, replace(default, **traffic_fields), target)
    if hardware == LOCAL:
        measured = profile.sources.get("rates", "")
        plan.notes.append(f"This machine's speed: {measured} If it has changed, add --remeasure.")
    if helm_values and plan.cluster:
        write_values(helm_values, plan.cluster, settings, profile)
        plan.notes.append(f"The Helm values are in {helm_values}.")
    return plan
