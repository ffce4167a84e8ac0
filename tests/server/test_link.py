"""The collector's side of resuming, access and limits, on a virtual clock."""

import errno
import os

import pytest
import trio

from layerscope_protocol import link
from layerscope_protocol.framing import Framer
from layerscope_protocol.link import LinkConfirm, LinkEnd, LinkRefuse, LinkResume, Refusal
from layerscope_protocol.metadata import LINK_PACKET_VERSIONS, StreamMetadata
from layerscope_protocol.packets import Ack, encode
from layerscope_server.store import appender, indexing
from layerscope_server.store.recording import OPEN, SEALED
from tests import captures, reports

NAME = "20.08/conv3"
DATA = captures.read(NAME)
CUTS = [raw.end for raw in Framer().feed(DATA).packets]
OFFER = encode(StreamMetadata(pid=1, info="sender", packet_versions=LINK_PACKET_VERSIONS))
SECRET = b"a secret, 16 b.."


@pytest.fixture
def introduce(connect):
    async def introduce(admission=None, **fields):
        peer = connect(**admission or {})
        await peer.send(OFFER)
        await peer.send(encode(link.LinkHello(**{"stream_id": SECRET, "opening": DATA[: CUTS[0]]} | fields)))
        return peer

    return introduce


async def finish(peer, store):
    [resume] = peer.heard(LinkResume)
    await peer.send(DATA[resume.offset :] + encode(LinkEnd()))
    assert peer.writes[-1] == [LinkConfirm(len(DATA)), LinkEnd()]
    assert store.recordings() == [peer.recording]
    report = reports.of(peer.recording)
    reports.assert_matches(report, captures.expected(NAME))
    assert (report["recording"]["state"], report["notes"]) == ("closed", [])
    return resume.offset


async def test_a_cut_in_mid_packet_resumes_before_that_packet(autojump_clock, introduce, store):
    first = await introduce()
    await first.send(DATA[CUTS[0] : CUTS[6] + 11])
    await first.leave()
    assert first.recording.manifest().ending == "disconnected"
    indexing.compress_next(first.recording)  # with no part, so its size is not written anywhere
    assert await finish(await introduce(confirmed=CUTS[3]), store) == CUTS[6]


@pytest.mark.parametrize("tail", [DATA[CUTS[6] : CUTS[6] + 11], bytes(4096)], ids=["kill", "power cut"])
@pytest.mark.parametrize("recovered", [False, True])
async def test_what_a_killed_collector_half_wrote_is_sent_again(autojump_clock, introduce, store, tail, recovered):
    first = await introduce()
    await first.send(DATA[CUTS[0] : CUTS[6]])
    await first.leave()
    first.recording.segment_path(0, SEALED).unlink()
    first.recording.segment_path(0, OPEN).write_bytes(DATA[: CUTS[6]] + tail)
    if recovered:
        indexing.recover(first.recording)
        indexing.index_next(first.recording)
    assert await finish(await introduce(), store) == CUTS[6]


async def test_a_hole_that_a_power_cut_left_is_sent_again(autojump_clock, introduce, store):
    for start, end in (0, 6), (6, 8):
        peer = await introduce()
        await peer.send(DATA[CUTS[start] : CUTS[end]])
        await peer.leave()
    os.truncate(peer.recording.segment_path(0, SEALED), CUTS[4] + 3)
    assert await finish(await introduce(confirmed=CUTS[4]), store) == CUTS[4]


async def test_only_what_is_synced_is_confirmed(autojump_clock, introduce, monkeypatch):
    peer, synced = await introduce(), {}
    monkeypatch.setattr(appender, "sync", lambda path: synced.update({path.name: path.stat().st_size}))
    await peer.send(DATA[CUTS[0] : CUTS[5]] + encode(link.LinkHeartbeat()))
    assert peer.heard(LinkConfirm)[-1].offset == synced[peer.recording.segment_path(0, OPEN).name] == CUTS[5]
    await peer.leave()


async def test_a_half_open_connection_is_noticed(autojump_clock, introduce, caplog):
    peer = await introduce()
    for _ in range(20):
        await peer.send(encode(link.LinkHeartbeat()))
    assert not peer.closed
    confirms = len(peer.heard(LinkConfirm))
    await trio.sleep(link.SILENCE_SECONDS)
    assert peer.closed
    assert len(peer.heard(LinkConfirm)) >= confirms + 3
    assert "disconnected after 181 B: silent for 10 s" in caplog.text


async def test_a_pause_of_the_collector_is_not_the_senders_silence(autojump_clock, introduce):
    peer = await introduce()
    autojump_clock.jump(2 * link.SILENCE_SECONDS)
    await trio.sleep(0.1)
    await peer.send(DATA[CUTS[0] : CUTS[5]] + encode(link.LinkHeartbeat()))
    assert (peer.closed, peer.heard(LinkConfirm)[-1].offset) == (False, CUTS[5])
    await peer.leave()


async def test_a_new_connection_displaces_the_old_one(autojump_clock, introduce, store):
    old = await introduce()
    await old.send(DATA[CUTS[0] : CUTS[5]])
    new = await introduce()
    assert old.closed
    assert await finish(new, store) == CUTS[5]


async def test_an_end_whose_echo_was_lost_is_echoed_again(autojump_clock, introduce, store):
    await finish(await introduce(), store)
    assert await finish(await introduce(), store) == len(DATA)


async def test_another_collector_cannot_write_the_same_recording(autojump_clock, introduce, store):
    first = await introduce()
    second = await introduce({"max_connections": 5})
    assert second.heard(LinkRefuse) == [
        LinkRefuse(Refusal.LATER, "cannot write to the store: another collector is recording this stream")
    ]
    await finish(first, store)


async def test_only_the_secret_resumes_and_no_secret_is_kept(autojump_clock, introduce, store, caplog):
    admission = {"token": "hunter2", "tags": {"site": "lab"}}
    tags = ("model", "v3"), ("site", "claimed")
    peer = await introduce(admission, token="hunter2", host="board-7", unix_ns=5, monotonic_ns=6, tags=tags)
    guess = await introduce(
        admission, token="hunter2", stream_id=peer.recording.id.encode().ljust(16), confirmed=CUTS[2]
    )
    assert guess.heard(LinkRefuse)[0].refusal == Refusal.NEW_STREAM
    await finish(peer, store)
    manifest = peer.recording.manifest()
    assert (manifest.host, manifest.clock_unix_ns, manifest.tags) == ("board-7", 5, {"model": "v3", "site": "lab"})
    kept = b"".join(path.read_bytes() for path in store.path.rglob("*.*")) + caplog.text.encode()
    assert not any(secret in kept for secret in (b"hunter2", SECRET, SECRET.hex().encode()))


async def test_a_collector_with_less_than_was_confirmed_asks_for_a_new_stream(autojump_clock, introduce):
    await (await introduce()).leave()
    assert (await introduce(confirmed=CUTS[2])).heard(LinkRefuse)[0].refusal == Refusal.NEW_STREAM


async def test_without_the_token_nothing_is_recorded_but_on_the_local_socket(autojump_clock, introduce, connect, store):
    for token, reason in ("", "a token is needed, and none was given"), ("hunter3", "wrong token"):
        peer = await introduce({"token": "hunter2"}, token=token)
        assert (peer.heard(LinkRefuse | Ack), peer.closed) == ([LinkRefuse(Refusal.TOKEN, reason)], True)
    plain = connect(token="hunter2")
    await plain.send(DATA)
    assert (plain.writes, plain.closed, store.recordings()) == ([], True, [])
    local = connect(token="hunter2", local=True)
    await local.send(DATA)
    await local.leave()
    assert len(store.recordings()) == 1


async def test_past_the_connection_limit_a_link_is_refused_and_arm_nn_drained(
    autojump_clock, introduce, connect, store
):
    first = await introduce({"max_connections": 1})
    second = await introduce({"max_connections": 1}, stream_id=bytes(16))
    assert "--max-connections" in second.heard(LinkRefuse)[0].reason
    armnn = connect(max_connections=1, local=True)
    await armnn.send(DATA)
    assert (armnn.writes, armnn.closed) == ([[Ack()]], False)
    await finish(first, store)
    assert (await introduce({"max_connections": 1}, stream_id=bytes(16))).heard(Ack)


async def test_a_full_disk_pauses_a_link_and_loses_nothing(autojump_clock, introduce, store, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    first = await introduce()
    with monkeypatch.context() as patch:
        patch.setattr(appender, "append_whole", fail)
        await first.send(DATA[CUTS[0] :])
    assert first.heard(LinkRefuse) == [LinkRefuse(Refusal.LATER, "cannot write to the store: No space left on device")]
    assert await finish(await introduce(), store) == CUTS[0]


async def test_a_bad_stream_is_not_resumed(autojump_clock, introduce):
    first = await introduce()
    await first.send(DATA[CUTS[0] : CUTS[3]] + b"garbage!")
    for peer in first, await introduce():
        [refusal] = peer.heard(LinkRefuse)
        assert refusal.refusal == Refusal.NEW_STREAM
        assert f"byte {CUTS[3]}" in refusal.reason


async def test_loss_and_notes_reach_the_report_while_live(autojump_clock, introduce):
    peer = await introduce()
    packets = link.LinkNote("one"), link.LinkLoss(dropped=5, sampled_out=6), link.LinkNote("two"), link.LinkHeartbeat()
    await peer.send(b"".join(map(encode, packets)))
    report = reports.of(peer.recording)
    assert (report["loss"]["dropped"], report["loss"]["sampled_out"], report["notes"][:2]) == (5, 6, ["one", "two"])
    await peer.leave()
