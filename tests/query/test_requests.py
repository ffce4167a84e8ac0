"""Requests: the figures of generation, a service's routes, and a warm-up of whole requests."""

import json
import re

import pytest

from layerscope_protocol.labels import AWAITING_TURN
from layerscope_server.api import Views
from tests import reports
from tests.planted import START_NS, connect, explained
from tests.program import run
from tests.served import BETWEEN_NS, DECODE_NS, ENCODE_NS, Generator, generating, serving


def generation(source, **options):
    [network] = reports.of(source, **options)["networks"]
    return network["generation"]


def phases(found):
    return {each["value"]: (each["inferences"]["count"], each["inferences"]["total_ns"]) for each in found["phases"]}


@pytest.mark.parametrize("exact", [True, False])
def test_the_figures_of_generation(tmp_path, exact):
    found = generation(generating(tmp_path / "run.bin", [5, 400, 3], batch=2), exact=exact)
    assert (found["requests"], found["prompt_tokens"], found["generated_tokens"]) == (3, 2 * 408, 2 * 12)
    first, later = found["first_token"], found["next_token"]
    assert (first["count"], first["min_ns"], first["p50_ns"], first["max_ns"]) == (3, 3500, 5500, 400_500)
    assert (later["count"], later["min_ns"], later["max_ns"]) == (9, DECODE_NS + BETWEEN_NS, DECODE_NS + BETWEEN_NS)
    assert (found["total_ns"], found["outside_ns"]) == (408_000 + 9 * DECODE_NS + 15 * BETWEEN_NS, 15 * BETWEEN_NS)
    assert found["tokens_per_second"] == pytest.approx(24e9 / found["total_ns"])
    assert phases(found) == {"prefill": (3, 408_000), "decode": (9, 9 * DECODE_NS)}


def test_the_report_opens_with_them_and_shows_each_phase_apart(tmp_path):
    text = run("report", generating(tmp_path / "run.bin", [2, 2], encode_ns=ENCODE_NS)).stdout
    opening, *tables = text.split("\n\n")[1:5]
    assert opening.splitlines()[1:5] == [
        "time to first token: p50 33.0 us, p99 33.0 us",
        "time for each further token: p50 10.5 us, p99 10.5 us",
        "61,538 tokens a second; 4.6% of the time is outside the model",
        "2 requests in 130 us: 14 prompt tokens, 8 generated",
    ]
    assert [(each.splitlines()[0], each.splitlines()[-2].split()[0]) for each in tables] == [
        ("model, phase=encode", "encoder"),
        ("model, phase=prefill", "decoder"),
        ("model, phase=decode", "decoder"),
    ]
    assert "Findings" not in text


@pytest.mark.parametrize("around", [None, "my loop", "request"])
def test_a_hand_written_loop_has_requests_too(tmp_path, around):
    with connect(tmp_path / "run.bin") as client, client.span("main", start_ns=0, end_ns=2 * START_NS):
        model = Generator(client)
        for prompt in 5, 9:
            model.request(prompt, 3, name=around) if around else model.sequence(prompt, 3)
    found = generation(tmp_path / "run.bin")
    assert (found["requests"], found["generated_tokens"]) == (2, 6)
    assert found["first_token"]["max_ns"] == 9000 + BETWEEN_NS * bool(around)
    assert generation(tmp_path / "run.bin", warmup=1)["prompt_tokens"] == 9


def test_scoring_texts_or_repeating_one_step_is_no_generation(tmp_path):
    with connect(tmp_path / "run.bin") as client:
        scorer, repeater = Generator(client, "scorer"), Generator(client, "repeater")
        repeater.now *= 2
        for _ in range(4):
            scorer.sequence(8, 1)
        for _ in range(4):
            repeater.step(repeater.decoder, 100, phase="decode", tokens=1, context=1)
    networks = reports.of(tmp_path / "run.bin", warmup=1)["networks"]
    assert [(each["generation"], each["inferences"]["count"]) for each in networks] == [(None, 3), (None, 3)]


@pytest.mark.parametrize(("around", "tokens"), [("request", None), ("generate", 2)])
def test_a_request_of_one_call_generates_only_if_it_was_asked_to(tmp_path, around, tokens):
    found = generation(generating(tmp_path / "run.bin", [8, 8], new=1, name=around))
    assert (found and found["generated_tokens"]) == tokens


def test_each_prompt_of_a_pipeline_has_a_time_to_its_first_token(tmp_path):
    with connect(tmp_path / "run.bin") as client, client.span("pipeline", start_ns=START_NS, end_ns=2 * START_NS):
        model = Generator(client)
        for prompt in 2, 400:
            model.sequence(prompt, 3)
    found = generation(tmp_path / "run.bin")
    first = found["first_token"]
    assert (found["requests"], first["min_ns"], first["max_ns"], found["next_token"]["count"]) == (1, 2500, 400_500, 4)


def test_interleaved_sequences_are_told_apart_by_their_request(tmp_path):
    with connect(tmp_path / "run.bin") as client:
        model = Generator(client)
        for step, phase in enumerate(("prefill", "decode", "decode")):
            for request in "ab":
                model.step(model.decoder, 1000, phase=phase, tokens=1, context=step, request=request)
    found = generation(tmp_path / "run.bin")
    assert (found["requests"], found["next_token"]["count"], found["next_token"]["p50_ns"]) == (2, 4, 3000)


def test_the_warm_up_is_of_whole_requests_in_every_command(tmp_path):
    path = generating(tmp_path / "run.bin", [50, *[5] * 12])
    found = reports.of(path, warmup=2)
    assert (found["networks"][0]["inferences"]["count"], found["spans"][0]["count"]) == (44, 11)
    assert found["networks"][0]["generation"]["prompt_tokens"] == 55
    assert min(each.number for each in explained(path, warmup=2, slowest=100).networks[0].inferences) == 9
    assert len(run("export", path, "--warmup", 2, "--format", "csv").stdout.splitlines()) == 1 + 11 + 2 * 44
    compared = json.loads(run("diff", path, path, "--warmup", 2, "--format", "json").stdout)
    assert [each["inference"]["base_count"] for each in compared["networks"]] == [11, 33]
    assert "leaving out 2 warm-up requests" in run("report", path, "--warmup", 2).stdout


@pytest.mark.parametrize(("requests", "new", "counts"), [(12, 4, [11, 11, 33]), (1, 41, [38])])
def test_diffs_own_warm_up_is_of_whole_requests_if_that_leaves_any(tmp_path, requests, new, counts):
    path = generating(tmp_path / "run.bin", [5] * requests, new=new, encode_ns=ENCODE_NS)
    compared = json.loads(run("diff", path, path, "--format", "json").stdout)
    found = [each["inference"]["base_count"] for each in compared["networks"]]
    assert sorted(filter(None, found)) == counts


def test_the_table_of_phases_names_another_network_and_agrees_with_its_heading(tmp_path):
    with connect(path := tmp_path / "run.bin") as client:
        model, draft = Generator(client), Generator(client, "draft")
        with client.span("generate", start_ns=START_NS, end_ns=START_NS + 100_000):
            draft.sequence(20, 4)
            model.now = draft.now
            model.sequence(20, 3)
    text = run("report", path, "--network", "model", "--depth", 1).stdout
    shares = {line.split("  ")[0]: line.split("%")[0].split()[-1] for line in text.splitlines() if line[:2] == "(o"}
    assert shares == {"(other networks)": "50.0", "(outside the model)": "10.0"}
    assert "10.0% of the time is outside the model" in text


def test_a_slower_encoder_fails_the_check(tmp_path):
    base, new = (
        generating(tmp_path / f"{took}.bin", [2] * 14, new=20, encode_ns=took) for took in (ENCODE_NS, 2 * ENCODE_NS)
    )
    summary = json.loads(run("diff", base, new, "--fail-above", 5, "--format", "json", status=1).stdout)["summary"]
    assert summary.endswith(", encoder of model, phase=encode (+100.0%).")


def with_pauses(path, pause_ns, name):
    """Each decode step comes after a span of this name and length."""
    with connect(path) as client:
        model = Generator(client)
        for _ in range(14):
            model.sequence(2, 1)
            for context in range(2, 6):
                client.record(name, model.now, model.now + pause_ns)
                model.now += pause_ns
                model.step(model.decoder, DECODE_NS, phase="decode", tokens=1, context=context)
    return path


def test_more_time_between_steps_fails_the_check_unless_it_is_layerscopes_own(tmp_path):
    base = with_pauses(tmp_path / "base.bin", 0, "sampling")
    new, waiting = (with_pauses(tmp_path / f"{len(name)}.bin", 2100, name) for name in ("sampling", AWAITING_TURN))
    text = run("diff", base, new, "--fail-above", 5, status=1).stdout
    assert "Slower by more than 5%: the time for each token of model, phase=decode (+20.0%)." in text
    assert re.search(r"\(with time between\) +FAILS +10.5 us +12.6 us", text)
    assert "time between" not in run("diff", base, waiting, "--fail-above", 5, "--fail-undecided").stdout


def test_every_command_says_that_layerscope_held_requests_up(tmp_path):
    run("import", with_pauses(tmp_path / "run.bin", 1000, AWAITING_TURN))
    run("archive", "--to", archive := (tmp_path / "archive").as_uri())
    for command in ["report"], ["explain"], ["fleet", "--from", archive]:
        assert "held requests up for 56.0 us, while another command had its turn" in run(*command).stdout


def test_a_stray_call_of_a_module_does_not_keep_the_check_from_passing(tmp_path):
    with connect(path := tmp_path / "run.bin") as client:
        model = Generator(client)
        for _ in range(14):
            model.request(5, 3)
        model.step(model.encoder, 10, module="embeddings")
    assert "few and brief: the inferences with no phase" in run("diff", path, path, "--fail-above", 5).stdout


def test_a_span_has_its_layers_shapes_only_if_its_inputs_are_those_of_the_first_call(tmp_path):
    path = generating(tmp_path / "run.bin", [5, 9, 5], new=2, encode_ns=ENCODE_NS)
    with Views(path) as views:
        rows = (
            views.spans.filter("kind = 'execution'").order("start_ns").select("attributes['shape'], shapes").fetchall()
        )
    first, other = (
        [("1x7", "1x7 -> 1x7"), ("1x5", "first"), ("1x1", None)],
        [("1x7", "1x7 -> 1x7"), ("1x9", None), ("1x1", None)],
    )
    assert rows == first + other + first


def test_each_route_says_how_much_of_it_is_inference(tmp_path):
    many, one = reports.of(serving(tmp_path / "run.bin"))["requests"]
    assert (one["name"], one["count"], one["inferences"], one["failed"]) == ("GET /one", 10, 10, 1)
    assert (one["inference_ns"], one["self_ns"], one["p50_ns"]) == (220_000, 40_000, 24_000)
    assert (many["name"], many["inference_ns"], many["failed"]) == ("POST /many", 600_000, 0)


def test_inferences_that_overlap_in_a_request_count_once(tmp_path):
    with connect(tmp_path / "run.bin") as client:
        network = client.network("net")
        request = client.record("request", 100, 200, attributes={"request": "a"})
        for start, end in (110, 150), (120, 130), (140, 160), (190, 250):
            network.record(start, end, parent=request)
    [route] = reports.of(tmp_path / "run.bin")["requests"]
    assert (route["inferences"], route["inference_ns"]) == (4, 60)
