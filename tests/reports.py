"""Reports made in this process, and the check of one against a capture's independent figures."""

import dataclasses

from layerscope_server.query.grouping import Grouping
from layerscope_server.report.compute import build_report
from tests.selections import selected


def of(sources, by="layer", exact=True, **conditions):
    with selected(sources, **conditions) as selection:
        return dataclasses.asdict(build_report(selection, Grouping(by), exact=exact))


def layers(report, field="total_ns"):
    return {layer["name"]: layer[field] for network in report["networks"] for layer in network["layers"]}


def figures(report):
    """All but where the recording came from."""
    return {key: value for key, value in report.items() if key != "recording"}


def assert_matches(report, expected):
    for key in "process", "pid", "software":
        assert report["recording"][key] == expected["metadata"][key]
    assert report["recording"]["bytes"] == expected["bytes"]
    assert report["recording"]["spans"] == expected["inferences"] + expected["executions"]

    loss, undescribed = report["loss"], report["undescribed"]
    assert loss["incomplete_inferences"] == expected["inferences_incomplete"]
    assert loss["incomplete_executions"] == expected["executions_incomplete"]
    assert loss["executions_without_layer"] == expected["executions_without_layer"]
    assert loss["unreadable_packets"] == 0

    inferences = [network["inferences"] for network in report["networks"]] + [undescribed["inferences"]]
    executions = [layer for network in report["networks"] for layer in network["layers"]] + [undescribed["executions"]]
    assert sum(times["count"] for times in inferences) == expected["inferences"]
    assert sum(times["count"] for times in executions) == expected["executions"]
    assert sum(times["total_ns"] for times in executions) == expected["execution_total_ns"]

    for network, wanted in zip(report["networks"], expected["networks"], strict=True):
        assert network["id"] == wanted["guid"]
        assert network["inferences"]["count"] == wanted["inferences"]
        assert network["inferences"]["total_ns"] == wanted["inference_total_ns"]
        keys = "name", "inputs", "count", "total_ns"
        assert [[layer["id"], *map(layer.get, keys)] for layer in network["layers"]] == [
            [layer["guid"], *map(layer.get, keys)] for layer in wanted["layers"]
        ]
        assert {layer["backend"] for layer in network["layers"]} == {"CpuRef"}

    sampled = [counter for counter in report["counters"] if counter["samples"]]
    assert {str(counter["id"]): counter["total"] for counter in sampled} == expected["counter_totals"]
    assert all(counter["samples"] == expected["counter_samples"] for counter in sampled)
