"""An inspection as tables."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from rich.text import Text

from daybreak_cli.output import Cell, console, count_text, print_table
from daybreak_cli.tools.inspect.inspection import Inspection
from daybreak_cli.tools.inspect.nearest import Likeness
from daybreak_cli.tools.inspect.structure import BACKENDS, LayerKind
from daybreak_cli.tools.inspect.tensors import TensorFault
from daybreak_engine.shape_trace.backends import Coverage

MAX_ROWS = 40  # `--json` has them all.


def print_inspection(found: Inspection) -> None:
    facts: dict[str, Cell] = {"Type": found.model_type, "Stored as": found.quantization or "float"}
    if counts := found.parameters:
        tower = f", {count_text(counts.vision)} in the vision tower" if counts.vision else ""
        facts["Parameters"] = f"{count_text(counts.total)}: {count_text(counts.active)} active{tower}"
        facts["Positions"] = f"{found.max_positions:,}"
    facts["Tensors"] = None if found.stored_tensors is None else f"{found.stored_tensors:,}"
    print_table(found.model, ["", ""], facts.items())
    for kind in found.layers:
        _print_layers(kind)
    if found.operators:
        rows = ([Text(each.name), *map(_coverage_cell, each.backends.values())] for each in found.operators)
        print_table("Operators", ["Operator", *BACKENDS], rows)
    if found.tensor_faults:
        _print_tensors("Tensors that differ", found.tensor_faults)
    if found.nearest:
        _print_nearest(found.nearest, found.next_nearest)
    output = console()
    for remark in (*found.notes, *found.problems):
        output.print(remark)
    if found.problems:
        output.print(Text("Daybreak cannot serve it.", "red"))
    elif found.servable is None:
        output.print(Text("Daybreak supports this config. Serving it needs the weights too.", "green"))
    else:
        output.print(Text("Daybreak can serve it.", "green"))


def _print_layers(kind: LayerKind) -> None:
    rows = [[each.kind, ", ".join(f"{key}={n}" for key, n in each.sizes.items())] for each in kind.sublayers]
    for unit, shapes in (("token", kind.token_state), ("sequence", kind.sequence_state)):
        if states := [f"{name} {'x'.join(map(str, shape))}" for name, shape in shapes.items()]:
            rows.append([f"State of a {unit}", ", ".join(states)])
    rows.append(["Parameters", f"{count_text(kind.parameters)}: {count_text(kind.active_parameters)} active"])
    count, numbers = len(kind.layers), _numbers(kind.layers)
    print_table(f"Each of {count} layers: {numbers}" if count > 1 else f"Layer {numbers}", ["", ""], rows)


def _numbers(numbers: Sequence[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts if len(texts) < 6 else [*texts[:3], "...", texts[-1]])


def _coverage_cell(coverage: Coverage) -> Text:
    style = "red" if coverage.kind == "missing" else "yellow" if coverage.slow else ""
    return Text(coverage.kind + (f" ({coverage.note})" if coverage.note else ""), style)


def _print_nearest(nearest: Likeness, others: Mapping[str, float]) -> None:
    facts = {"Family": nearest.family, "Similarity": f"{nearest.similarity:.0%}"}
    if nearest.section:
        facts["Compared with"] = f"`{nearest.section}` alone"
    if nearest.prefixes:
        facts["Tensors renamed"] = "from `{}` to `{}`".format(*nearest.prefixes)
    if others:
        facts["Next"] = ", ".join(f"{name} {share:.0%}" for name, share in others.items())
    print_table("The nearest family", ["", ""], facts.items())
    if nearest.keys:
        _print_some(
            "Config keys that differ", ["Key", "For this family it"], [[k.key, k.fault] for k in nearest.keys]
        )
    if nearest.tensors:
        _print_tensors("Tensors that differ, counting one expert a layer", nearest.tensors)


def _print_tensors(title: str, faults: Sequence[TensorFault]) -> None:
    _print_some(
        title, ["The checkpoint", "Tensors", "Count"], [[f.fault, f.tensors, f.count] for f in faults]
    )


def _print_some(title: str, columns: Sequence[str], rows: list[list[Cell]]) -> None:
    if len(rows) > MAX_ROWS:
        title += f" ({MAX_ROWS} of {len(rows)}; --json has all)"
    print_table(title, columns, rows[:MAX_ROWS])
