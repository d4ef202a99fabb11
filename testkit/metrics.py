"""Reads values from the text that a service exposes to Prometheus."""

from prometheus_client.parser import text_string_to_metric_families


def metric(text, name, **labels):
    """Return the sum of the series `daybreak_<name>` that have these labels. Fail if there is none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"daybreak_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, f"There is no series {name} with {labels}."
    return sum(values)
