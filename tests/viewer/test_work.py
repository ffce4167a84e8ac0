"""Attributes in the viewer, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests import program
from tests.planted import connect
from tests.served import ENCODE_NS, Generator, generating, serving
from tests.viewer import recordings
from tests.viewer.browser import Viewer, column, figures, settle, visit

_KEEP_LABELS = """
    const { fillText } = CanvasRenderingContext2D.prototype;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
        (this.canvas.labels ??= []).push(text);
        fillText.call(this, text, ...rest);
    };
"""


@pytest.fixture
def service(tmp_path):
    with Viewer(serving(tmp_path / "service.bin")) as viewer:
        yield viewer
        viewer.stop()


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    settle(page)


def test_a_condition_and_a_split_narrow_the_page_and_stay_in_its_url(page, service):
    visit(page, service.opening)
    assert column(page, "Requests", "In inference") == ["83.3%", "84.6%"]
    enter(page, "Where", "tokens>20")
    page.get_by_label("Split by").select_option("route")
    settle(page)
    assert column(page, "By attribute", "Count") == ["15", "5"]
    page.get_by_role("region", name="By attribute").get_by_role("cell", name="/one").click()
    page.reload()
    settle(page)
    assert (figures(page)["Inferences"], column(page, "Layers", "Self")[0]) == ("5", "160 µs")
    page.get_by_label("Remove tokens>20").click()
    settle(page)
    assert figures(page)["Inferences"] == "10"


def test_the_plot_and_a_requests_id_lead_to_an_inference(page, service):
    visit(page, service.opening)
    plot = page.get_by_role("img", name="Latency against tokens")
    plot.click(position={"x": plot.bounding_box()["width"] - 28, "y": 12})
    expect(page.get_by_role("region", name="Why")).to_contain_text("40 tokens, against a median of 20")
    enter(page, "Find a request", "r7")
    expect(page.locator(".attributes")).to_contain_text("request=r7")
    assert figures(page)["Inference 7"] == "7.00 µs"
    enter(page, "Find a request", "<b>none")
    expect(page.get_by_role("dialog")).to_contain_text("Request <b>none")
    assert "no span has the attribute 'size'" in service.json("/file/scatter?key=size", 400)["error"]


def test_the_offline_file_has_generation_and_the_phases(page, tmp_path):
    program.run("report", generating(tmp_path / "run.bin", [2, 9, 2], encode_ns=ENCODE_NS), "-o", tmp_path / "run.html")
    visit(page, (tmp_path / "run.html").as_uri())
    assert (figures(page)["Generated"], figures(page)["Each further token"]) == ("12", "10.5 µs p99 10.5 µs")
    assert column(page, "By attribute", "Value") == ["encode", "prefill", "decode"]
    page.get_by_role("link", name="Inference", exact=True).click()
    expect(page.locator(".attributes")).to_contain_text("phase=encode")


def test_the_flags_hold_from_page_to_page(page, tmp_path):
    paths = ",".join(str(serving(tmp_path / f"{name}.bin")) for name in "ab")
    with Viewer(paths, "--warmup", 3, "--by", "op", "--where", "method=GET") as viewer:
        visit(page, viewer.opening)
        for name in "Inference", "Overview":
            page.get_by_role("link", name=name, exact=True).click()
            settle(page)
        assert (figures(page)["Inferences"], column(page, "Layers", "Operator")[0]) == ("20", "Linear")
        page.get_by_role("link", name="Recordings").click()
        page.get_by_role("cell", name="file-1").click()
        settle(page)
        assert (figures(page)["Inferences"], column(page, "Layers", "Operator")[0]) == ("10", "Linear")
        viewer.stop()


def test_one_inference_without_layer_times(page, show, shown, tmp_path):
    with connect(path := tmp_path / "window.bin") as client:
        network = client.network("net")
        layer = network.layer("dense", backend="CPUExecutionProvider")
        with network.inference(start_ns=10**9, end_ns=10**9 + 5000, attributes={"tokens": 1}):
            layer.record(10**9, 10**9 + 4000)
        with network.inference(start_ns=2 * 10**9, end_ns=2 * 10**9 + 14_811_269, attributes={"tokens": 2}):
            pass
    page.add_init_script(_KEEP_LABELS)
    show(f"r/{recordings.add(shown.store, path)}?where=tokens%3D2")
    layers = page.get_by_role("region", name="Layers")
    expect(layers).to_contain_text("Set LAYERSCOPE_PROFILE_EVERY")
    assert layers.locator("tr, .icicle button").count() == 0
    for chart in page.locator(".scatter canvas"), page.locator(".latency canvas"):
        assert set(chart.evaluate("(canvas) => canvas.labels")) >= {"14.5 ms", "15.0 ms"}


def test_generation_has_the_share_of_a_draft_model(page, show, shown, tmp_path):
    with connect(path := tmp_path / "draft.bin") as client:
        model, draft = Generator(client), client.network("draft")
        with client.span("generate", start_ns=model.now, end_ns=model.now + 100_000):
            model.sequence(2, 4)
            with draft.inference(start_ns=model.now, end_ns=model.now + 25_000):
                pass
    show(f"r/{recordings.add(shown.store, path)}?network=model")
    assert figures(page)["In other networks"] == "25.0%"
