"""Reading what a service gives Prometheus."""

from prometheus_client.parser import text_string_to_metric_families


def metric(text, name, **labels):
    """The sum of the series of that name, without its prefix, that have those labels. There must be one."""
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"daybreak_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values, f"There is no series {name} with {labels}."
    return sum(values)
