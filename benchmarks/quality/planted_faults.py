"""Measures how often `daybreak verify` locates a fault that is planted in one layer.

    python -m benchmarks.quality.planted_faults [FAMILY_OR_MODEL ...] [--schemes float32,w8a8,w4a8]
        [--places 3]

A family's name stands for its tiny random checkpoint. Each kind of fault is planted at --places random
places, one at a time. A fault counts as located if only its layer is named, and its operator is named first,
with at most one other. Each model is first run without a fault, where any divergence is a false alarm.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from daybreak_cli.tools.verify.model.compare import Comparison
from daybreak_cli.tools.verify.model.model_under_test import ModelUnderTest
from daybreak_core.architectures.registry import FAMILIES, open_model
from daybreak_core.settings import Settings
from testkit.planted_faults import KINDS
from testkit.references import INDEPENDENT, SCHEMES, reference_of, tiny_reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=INDEPENDENT)
    parser.add_argument("--schemes", default="float32,w8a8,w4a8")
    parser.add_argument("--places", type=int, default=3, help="for each model, scheme and kind")
    args = parser.parse_args()
    planted, located, alarms = Counter[str](), Counter[str](), 0
    for name in args.models:
        with tempfile.TemporaryDirectory() as root:
            model, golden = (
                tiny_reference(name, Path(root)) if name in FAMILIES else (name, reference_of(name))
            )
            for scheme in args.schemes.split(","):
                settings = Settings(str(model), cache_dir=Path(root), threads=1, **SCHEMES[scheme])
                under_test = ModelUnderTest(settings, open_model(settings), len(golden.sample.tokens))
                under_test.run(golden.sample, baseline := Comparison(golden))
                alarms += len(baseline.divergences)
                print(
                    name, scheme, *(f"\n  false alarm: {each}" for each in baseline.divergences), flush=True
                )
                for kind, places in KINDS.items():
                    faults, rng = list(places(under_test, Path(root))), random.Random(f"{name} {scheme}")
                    for fault in rng.sample(faults, min(args.places, len(faults))):
                        divergences = fault.divergences(under_test, golden)
                        planted[kind] += 1
                        located[kind] += (is_located := fault.is_located_by(divergences))
                        if not is_located:
                            print(f"  missed {kind} in {fault.part} layer {fault.layer}:", *divergences[:2])
    print(*(f"{kind}: {located[kind]} of {count} located" for kind, count in planted.items()), sep="\n")
    print(f"{alarms} false alarms")


if __name__ == "__main__":
    main()
