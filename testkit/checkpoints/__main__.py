"""Writes a random checkpoint of a family to a folder."""

import argparse

from daybreak_core.architectures.registry import FAMILIES
from testkit.checkpoints import write_checkpoint

parser = argparse.ArgumentParser(
    "python -m testkit.checkpoints", description=__doc__, argument_default=argparse.SUPPRESS
)
parser.add_argument("family", choices=FAMILIES)
parser.add_argument("folder")
parser.add_argument("--seed", type=int)
parser.add_argument("--size", choices=["tiny", "small"], help="for DeepSeek, Kimi Linear and GLM")
parser.add_argument("--mxfp4", action="store_true", help="for Kimi K3: store the routed experts packed")
parser.add_argument("--long", action="store_true", help="for Kimi K3: four layers and a narrow indexer")
parser.add_argument("--real-heads", action="store_true", help="give heads and latents their published sizes")
write_checkpoint(**vars(parser.parse_args()))
