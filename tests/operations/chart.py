"""Runs helm on the chart, and parses the objects that it renders."""

import json
import subprocess
from pathlib import Path

import yaml

from testkit.programs import find_program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "daybreak"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))
NAMESPACE = "serving"


class HelmError(Exception):
    pass


def helm(*arguments, example=None, values=None):
    """Run a helm command on the chart, and return its output. `values` override those of `example`."""
    files = ["--values", CHART / "examples" / f"{example}.yaml"] if example else []
    command = [find_program("helm"), *arguments, CHART, *files, "--values", "-"]
    result = subprocess.run(
        command, input=json.dumps(values or {}, ensure_ascii=False), capture_output=True, text=True
    )
    if result.returncode:
        raise HelmError(result.stderr)
    return result.stdout


def render(example=None, values=None, release="db"):
    """Render the chart, and return its Kubernetes objects by (kind, name)."""
    text = helm("template", "--namespace", NAMESPACE, release, example=example, values=values)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def pod_templates(workload):
    """Return the template of each pod in one replica of a workload, or [] if the object makes no pods."""
    spec = workload.get("spec", {})
    if group := spec.get("leaderWorkerTemplate"):
        return [group["leaderTemplate"], *[group["workerTemplate"]] * (group["size"] - 1)]
    return [spec["template"]] if "template" in spec else []
