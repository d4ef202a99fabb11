"""Prints the result of `daybreak inspect` as tables."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from rich.text import Text

from daybreak_cli.output import Cell, console, count_text, print_table
from daybreak_cli.tools.inspect.inspection import Inspection
from daybreak_cli.tools.inspect.nearest import FamilyMatch
from daybreak_cli.tools.inspect.structure import BACKENDS, LayerKind
from daybreak_cli.tools.inspect.tensors import TensorMismatch
from daybreak_engine.shape_trace.backends import Coverage

MAX_ROWS = 40  # The limit for a table of mismatches. `--json` lists every one.


def print_inspection(inspection: Inspection) -> None:
    facts: dict[str, Cell] = {"Type": inspection.model_type, "Stored as": inspection.quantization or "float"}
    if counts := inspection.parameters:
        vision = f", {count_text(counts.vision)} in the vision encoder" if counts.vision else ""
        facts["Parameters"] = f"{count_text(counts.total)}: {count_text(counts.active)} active{vision}"
        facts["Positions"] = f"{inspection.max_positions:,}"
    facts["Tensors"] = None if inspection.stored_tensors is None else f"{inspection.stored_tensors:,}"
    print_table(inspection.model, ["", ""], facts.items())
    for kind in inspection.layers:
        _print_layers(kind)
    if inspection.operators:
        rows = (
            [Text(each.name), *map(_coverage_cell, each.backends.values())] for each in inspection.operators
        )
        print_table("Operators", ["Operator", *BACKENDS], rows)
    if inspection.tensor_faults:
        _print_tensors("Tensors that differ", inspection.tensor_faults)
    if inspection.nearest:
        _print_nearest(inspection.nearest, inspection.next_nearest)
    output = console()
    for remark in (*inspection.notes, *inspection.problems):
        output.print(remark)
    if inspection.problems:
        output.print(Text("Daybreak cannot serve it.", "red"))
    elif inspection.servable is None:
        output.print(Text("Daybreak supports this config. Serving it needs the weights too.", "green"))
    else:
        output.print(Text("Daybreak can serve it.", "green"))


def _print_layers(kind: LayerKind) -> None:
    rows = [[each.kind, ", ".join(f"{key}={n}" for key, n in each.sizes.items())] for each in kind.sublayers]
    for unit, shapes in (("token", kind.token_state), ("sequence", kind.sequence_state)):
        if states := [f"{name} {'x'.join(map(str, shape))}" for name, shape in shapes.items()]:
            rows.append([f"State of a {unit}", ", ".join(states)])
    rows.append(["Parameters", f"{count_text(kind.parameters)}: {count_text(kind.active_parameters)} active"])
    count, numbers = len(kind.layers), _format_ranges(kind.layers)
    print_table(f"Each of {count} layers: {numbers}" if count > 1 else f"Layer {numbers}", ["", ""], rows)


def _format_ranges(numbers: Sequence[int]) -> str:
    """Format ascending layer numbers as ranges, such as "0-2, 5", and abbreviate a long list."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts if len(texts) < 6 else [*texts[:3], "...", texts[-1]])


def _coverage_cell(coverage: Coverage) -> Text:
    style = "red" if coverage.kind == "missing" else "yellow" if coverage.slow else ""
    return Text(coverage.kind + (f" ({coverage.note})" if coverage.note else ""), style)


def _print_nearest(nearest: FamilyMatch, others: Mapping[str, float]) -> None:
    facts = {"Family": nearest.family, "Similarity": f"{nearest.similarity:.0%}"}
    if nearest.section:
        facts["Compared with"] = f"`{nearest.section}` alone"
    if nearest.prefixes:
        facts["Tensors renamed"] = "from `{}` to `{}`".format(*nearest.prefixes)
    if others:
        facts["Next"] = ", ".join(f"{name} {similarity:.0%}" for name, similarity in others.items())
    print_table("The nearest family", ["", ""], facts.items())
    if nearest.keys:
        _print_truncated(
            "Config keys that differ", ["Key", "For this family it"], [[k.key, k.fault] for k in nearest.keys]
        )
    if nearest.tensors:
        _print_tensors("Tensors that differ, counting one expert a layer", nearest.tensors)


def _print_tensors(title: str, faults: Sequence[TensorMismatch]) -> None:
    _print_truncated(
        title, ["The checkpoint", "Tensors", "Count"], [[f.fault, f.tensors, f.count] for f in faults]
    )


def _print_truncated(title: str, columns: Sequence[str], rows: list[list[Cell]]) -> None:
    """Print a table of at most `MAX_ROWS` rows, and say in the title if rows were left out."""
    if len(rows) > MAX_ROWS:
        title += f" ({MAX_ROWS} of {len(rows)}; --json has all)"
    print_table(title, columns, rows[:MAX_ROWS])
