"""Provides a real Kubernetes API server for the tests of the chart."""

import os
import subprocess

import pytest
import yaml

from testkit.mesh.processes import eventually
from testkit.programs import find_program
from tests.operations.servers import kubernetes_api

CUSTOM_KINDS = {
    "LeaderWorkerSet": ("leaderworkerset.x-k8s.io", "v1"),
    "ScaledObject": ("keda.sh", "v1alpha1"),
    "PodMonitor": ("monitoring.coreos.com", "v1"),
    "PrometheusRule": ("monitoring.coreos.com", "v1"),
}


def permissive_crd(kind, group, version):
    """Return a CustomResourceDefinition for `kind` that accepts any fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with kubernetes_api(tmp_path_factory.mktemp("kubernetes")) as path:
        yield path


@pytest.fixture(scope="module")
def kubectl(kubeconfig):
    """Install the custom resource definitions, and return a function that runs kubectl.

    The variable CRD_FOLDER may name a folder of the real definitions, to use instead of the permissive ones.
    """

    def run(*arguments, objects=()):
        command = [find_program("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir", kubeconfig.parent]
        text = yaml.safe_dump_all(objects)
        return subprocess.run([*command, *arguments], input=text, capture_output=True, text=True)

    crds = [permissive_crd(kind, *place) for kind, place in CUSTOM_KINDS.items()]
    run("create", "-f", os.environ.get("CRD_FOLDER", "-"), objects=crds).check_returncode()
    eventually(lambda: run("get", ",".join(CUSTOM_KINDS)).returncode == 0)
    run("create", "namespace", "serving").check_returncode()
    return run
