import pytest

from tests import reports
from tests.streams import Stream

pytestmark = pytest.mark.usefixtures("each_kernel")
NAMES = ["input", "<Unnamed>", "activation", "output"]


def test_mid_2020_load_has_the_size_that_arm_nns_tests_expect():
    stream = Stream(dialect="mid-2020")
    stream.take()
    stream.chain(NAMES)
    assert [len(packet) for packet in stream.packets] == [1244]


@pytest.mark.parametrize("order", "<>")
def test_mid_2020_decodes_to_the_same_networks_layers_and_times(order):
    found = []
    for dialect in "20.08", "mid-2020":
        stream = Stream(order, dialect)
        chain = stream.chain(NAMES)
        stream.run(chain, stream.run(chain, 1000, [1, 20, 300, 4]), [2, 30, 400, 5])
        report = reports.of(stream.take())
        assert reports.layers(report) == dict(zip(NAMES, [3, 50, 700, 9], strict=True))
        [network] = report["networks"]
        del network["environments"]  # which have the release
        ids = [layer.pop("id") for layer in network["layers"]]
        assert [layer.pop("inputs") for layer in network["layers"]] == [[], *([guid] for guid in ids[:-1])]
        assert sorted(id_ for branch in network["tree"] for id_ in branch.pop("layers")) == sorted(ids)
        found.append(reports.figures(report))
    assert found[0] == found[1]


@pytest.mark.parametrize("release", ["19.11", "20.02", "20.05"])
def test_older_releases_are_named_and_not_misread(release):
    stream = Stream(dialect="20.05", software="Armnn 21.0" if release == "20.05" else f"Armnn {release}")
    stream.packet(0x04010000, stream.pack("IIQQQ", 3, 0, 1, 2, 3))
    stream.packet(0x04000000 if release == "19.11" else 0x0C000000, stream.pack("QHI", 1, 4, 9))
    report = reports.of(stream.take())
    [note] = report["notes"]
    assert f"Arm NN {release} is not decoded" in note
    assert (report["networks"], any(report["loss"].values())) == ([], False)
    # Before 20.05, counters are running totals, and would be summed wrongly.
    assert [counter["total"] for counter in report["counters"]] == ([9] if release == "20.05" else [])
