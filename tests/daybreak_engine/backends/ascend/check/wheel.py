"""Downloads the real torch_npu wheel, and imports it over placeholders for CANN's libraries.

The wheel is unpacked outside the environment, because an installed torch_npu loads on every `import torch`.
"""

import ctypes
import importlib
import re
import subprocess
import sys
import sysconfig
import tempfile
import warnings
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
from filelock import FileLock

from daybreak_core.settings import default_cache_dir

VERSION = 1  # Increase this when the placeholders change, because the unpacked folder is cached.
CANN = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "atb")
# Every placeholder function fails except these two, which together report that there is no device.
NO_DEVICE = {
    "aclrtGetDeviceCount": "int aclrtGetDeviceCount(unsigned* count) { *count = 0; return 0; }",
    "aclGetRecentErrMsg": 'const char* aclGetRecentErrMsg(void) { return ""; }',
}


@cache
def unpacked():
    """Return a cached folder that holds the torch_npu package, and CANN's placeholders in `cann/`."""
    release = torch.__version__.split("+")[0]
    name = f"torch_npu-{release}-{sysconfig.get_config_var('SOABI')}-{VERSION}"
    folder = default_cache_dir() / "tests" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as work:
        if not folder.exists():
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", work]
            subprocess.run([sys.executable, "-m", "pip", *download, f"torch-npu=={release}.*"], check=True)
            with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
                wheel.extractall(staged := Path(work) / "unpacked")
            _write_placeholders(staged)
            staged.rename(folder)
    return folder


def _write_placeholders(folder):
    """Compile a placeholder for each CANN library.

    The wheel's libraries resolve their symbols as they load, so the first placeholder defines all the
    symbols.
    """
    package, cann = folder / "torch_npu", folder / "cann"
    libraries = [*package.glob("*.so"), *package.glob("lib/*.so")]
    undefined = subprocess.run(["nm", "-Du", *libraries], check=True, capture_output=True, text=True).stdout
    pattern = r" U ((?:acl|rt|Msprof|Hccl|_ZN3atb|_ZN\w+getMutableKeys)\w+)$"
    functions = "\n".join(map(_placeholder, sorted(set(re.findall(pattern, undefined, re.MULTILINE)))))
    source = f'#include <string>\n#include <unordered_set>\nextern "C" {{\n{functions}\n}}'
    cann.mkdir()
    for name in CANN:
        output = ["-o", cann / f"lib{name}.so", f"-Wl,-soname,lib{name}.so"]
        subprocess.run(
            ["c++", "-shared", "-fPIC", "-xc++", "-", *output], input=source, check=True, text=True
        )
        source = ""


def _placeholder(name):
    if "getMutableKeys" in name:
        # This returns torch's set of allocator options. A GPU build of torch has already registered the same
        # options, and a duplicate aborts, so torch_npu gets an empty set.
        return f"void* {name}() {{ static std::unordered_set<std::string> keys; return &keys; }}"
    return NO_DEVICE.get(name, f"int {name}() {{ return 1; }}")


@cache
def import_torch_npu():
    """Import torch_npu and return it. The import patches torch for the rest of the process."""
    if find_spec("torch_npu") is None:
        for name in CANN:
            ctypes.CDLL(str(unpacked() / "cann" / f"lib{name}.so"), ctypes.RTLD_GLOBAL)
        sys.path.append(str(unpacked()))
    # torch_npu rejects a GPU build of torch, although that makes no difference to CPU tensors.
    with (
        patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cpu")),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "invalid escape sequence")
        return importlib.import_module("torch_npu")
