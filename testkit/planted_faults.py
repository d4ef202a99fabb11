"""Plants faults in a loaded model, to check that `daybreak verify` locates them.

benchmarks/quality/planted_faults.py counts how often it does.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

from daybreak_cli.tools.verify.model.checks import make_checkpoint_reader
from daybreak_cli.tools.verify.model.compare import Comparison
from daybreak_cli.tools.verify.model.golden import layer_of
from daybreak_core.hub.source import fetch_weights
from daybreak_engine.kv_cache.pools import StatePools
from daybreak_engine.layers.basic import LayerNorm, RmsNorm
from daybreak_engine.layers.parameters import Matrix, Parameter
from daybreak_engine.weights.packing import WeightLoader
from quant.cache import WeightCache
from quant.checkpoint import Checkpoint


@dataclass(frozen=True)
class PlantedFault:
    """Describes one fault: where it is, and a context manager that plants it."""

    part: str
    layer: int
    operator: str
    planted: Callable[[], AbstractContextManager]

    def divergences(self, under_test, golden):
        """Run the model with the fault planted, and return its divergences from the golden values."""
        with self.planted():
            under_test.run(golden.sample, comparison := Comparison(golden))
        return comparison.divergences

    def is_located_by(self, divergences):
        """Return whether the divergences name only this layer, and the first names this operator.

        The first divergence may name one other operator as well.
        """
        locations = {(each.part, each.layer) for each in divergences}
        named = divergences[0].operators if locations == {(self.part, self.layer)} else []
        return self.operator in named and len(named) <= 2


def modules(value, kinds, seen=None):
    """Yield every layer object of these kinds that is reachable from a model."""
    seen = set() if seen is None else seen
    if id(value) in seen or isinstance(value, Parameter):
        return
    seen.add(id(value))
    if isinstance(value, kinds):
        yield value
    if type(value).__module__.startswith(("daybreak_engine.layers", "daybreak_engine.models")):
        value = list(vars(value).values())
    for each in value if isinstance(value, list | tuple) else ():
        yield from modules(each, kinds, seen)


def name_of(parameter):
    return parameter.sources[0].name


def wrong_epsilons(under_test, cache_dir):
    """Yield a fault for each norm in a layer, which swaps an epsilon of 1e-5 for 1e-6 or the reverse."""
    for part, loaded in under_test.parts.items():
        for norm in modules(loaded.network, RmsNorm | LayerNorm):
            if hasattr(norm.weight, "value") and (layer := layer_of(name_of(norm.weight))) is not None:
                plant = partial(patch.object, norm, "eps", 1e-6 if norm.eps == 1e-5 else 1e-5)
                yield PlantedFault(
                    part, layer, "rms_norm" if isinstance(norm, RmsNorm) else "layer_norm", plant
                )


def swapped_gates(under_test, cache_dir):
    """Yield a fault for each gated MLP or set of routed experts, which swaps its gate and up matrices."""

    @contextmanager
    def plant(loaded, matrix):
        sources = make_checkpoint_reader(
            under_test.model, Checkpoint(fetch_weights(str(under_test.model.folder)))
        )
        loader = WeightLoader(sources, WeightCache(cache_dir), loaded.ops, loaded.numerics)
        loader.load([swapped := replace(matrix, experts=[pair[::-1] for pair in matrix.experts])], "a fault")
        with patch.object(matrix, "value", swapped.value):
            yield

    for part, loaded in under_test.parts.items():
        for matrix, _ in loaded.weights:
            name, layer = name_of(matrix), layer_of(name_of(matrix))
            if isinstance(matrix, Matrix) and layer is not None and (matrix.gated or "gate_proj" in name):
                operator = "fused_experts" if matrix.gated else "linear"
                yield PlantedFault(part, layer, operator, partial(plant, loaded, matrix))


def transposed_states(under_test, cache_dir):
    """Yield a fault for each recurrent state, which transposes the state during the KV transfer."""
    write_slot = StatePools.write_slot

    def plant(name):
        def write(pools, slot, data):
            write_slot(pools, slot, data)
            state = pools.tensors[name][slot]
            state.copy_(state.mT.reshape(state.shape).clone())

        return patch.object(StatePools, "write_slot", write)

    for state in under_test.model.architecture.state.slots:
        if "recurrent" in state.name:
            yield PlantedFault(
                "text", int(state.name.partition(".")[0]), "delta_rule", partial(plant, state.name)
            )


KINDS = {"epsilon": wrong_epsilons, "gate and up": swapped_gates, "state": transposed_states}
