"""Implements `--profile`, which measures the time that each module and operator takes in a step."""

import re
import time
from collections import Counter, defaultdict
from typing import Any

from daybreak_cli.tools.verify.model.hooks import VISION, Arguments, ForwardHook, Operator, module_of
from daybreak_cli.tools.verify.model.model_under_test import DECODE, DECODE_STEPS, PREFILL, ModelUnderTest
from daybreak_cli.tools.verify.model.sample import Sample
from daybreak_cli.tools.verify.report import Table, VerifyStage

PASSES = 3


class OperatorTimer(ForwardHook):
    """Sums the time and count of operator calls by phase, module and operator, over all layers.

    A module name such as `q_proj (+2)` stands for a matrix that fuses `q_proj` with two more modules.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds: defaultdict[str, defaultdict[tuple[str, str], float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self.calls: Counter[tuple[str, str, str]] = Counter()

    def call(self, name: str, operator: Operator, arguments: Arguments) -> Any:
        start, result = time.perf_counter(), operator(arguments)
        if self.ops.accelerator:
            self.ops.accelerator.synchronize()
        seconds, parameter = time.perf_counter() - start, self.parameter_in(arguments)
        module = re.sub(r"\.experts\.0\..*", ".experts", module_of(parameter)) if parameter else ""
        module = re.sub(r"\b(layers|blocks)\.\d+", r"\1.*", module)
        if parameter and name == "linear" and (others := len({each.name for each in parameter.sources}) - 1):
            module += f" (+{others})"
        self.seconds[self.phase][module, name] += seconds
        self.calls[self.phase, module, name] += 1
        return result


def profile(stage: VerifyStage, under_test: ModelUnderTest, sample: Sample) -> None:
    """Time the model's operators on the sample, and add a table for each phase to `stage`.

    Each module's time is the minimum over several passes, to reduce the effect of compilation and of
    interference from other programs. Operators are called from Python here, so decode is slower than a
    worker's graph replay.
    """
    timers = [OperatorTimer() for _ in range(PASSES)]
    for timer in timers:
        under_test.run(sample, timer)
    titles = {
        VISION: ("One image", 1),
        PREFILL: (f"Prefill of {len(sample.tokens) - DECODE_STEPS} tokens", 1),
        DECODE: ("One decode step", DECODE_STEPS),
    }
    for phase, keys in timer.seconds.items():
        modules = {key: min(each.seconds[phase][key] for each in timers) for key in keys}
        (title, steps), total = titles[phase], sum(modules.values())
        rows = [
            (module, name, timer.calls[phase, module, name] // steps, 1e3 * time / steps, 100 * time / total)
            for (module, name), time in sorted(modules.items(), key=lambda item: -item[1])
        ]
        stage.note(
            phase, f"{title.lower()} takes {1e3 * total / steps:.1f} ms in operators called from Python"
        )
        stage.tables.append(Table(title, ("Module", "Operator", "Calls", "ms", "%"), rows))
