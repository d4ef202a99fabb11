"""Holds the results of independent implementations on the random Kimi checkpoints.

Each JSON file names its source. `kimi` is a reference implementation that is checked against them.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file


def read_golden(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())


def weights_digest(folder):
    tensors = load_file(folder / "model.safetensors")
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def golden_image():
    y, x, c = np.indices((75, 130, 3))
    return Image.fromarray(((3 * x + 5 * y + (x * y // 7) * (c + 1) + 80 * c) % 256).astype(np.uint8))
