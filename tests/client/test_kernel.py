"""The compiled kernel against its twin, and both against the schemas."""

import contextvars
import gc
import random
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from layerscope._spans import slow_paths, twin
from layerscope_protocol import packing, span_encoder
from layerscope_protocol.framing import PacketType, frame
from layerscope_protocol.guids import static_guid
from layerscope_protocol.messages import Entity, Event, Label, Link, Relationship, encode_message
from layerscope_protocol.packets import Attribute, Attributes, Timeline, encode
from layerscope_protocol.span_records import ATTRIBUTE, END, EXECUTION, INFERENCE, LANES, LOAD, RECORD, WORKLOAD
from layerscope_protocol.writer import ARMNN_BUFFER_SIZE
from tests.span_records import random_records

LABELS = {7: packing.label(7, "CpuRef"), 8: packing.label(8, 5000 * "x")}


def encoded(encoder, records, floor=0, compact=False):
    size, *counts = encoder.encode(records, floor, LABELS, buffer := bytearray(), True, compact)
    return bytes(buffer[:size]), *counts


def link(kind, guid, head, tail, attribute):
    tail, attribute = (static_guid(each) if isinstance(each, str) else each for each in (tail, attribute))
    return Relationship(kind, guid, head, tail, attribute)


@pytest.mark.parametrize(
    ("kind", "name"), [(EXECUTION, "workload_execution"), (INFERENCE, "inference"), (LOAD, "network_load")]
)
@pytest.mark.parametrize("plain", [True, False])
def test_the_encoder_agrees_with_the_schemas(kernel, kind, name, plain):
    # No two bytes of these are alike, so a field of the wrong size or place shows.
    g, head, subject, failure = 0x0102030405060708, 0x1112131415161718, 0x2122232425262728, 0xB1B2B3B4B5B6B7B8
    start, end, thread = 0x4142434445464748, 0x5152535455565758, 0xE1E2E3E4
    records = RECORD.pack(g, g, head, subject, start, thread, kind, 0 if plain else LANES, not plain)
    records += RECORD.pack(g, g, 0, 0 if plain else failure, end, thread, END, 0, 0)
    further = [
        link(Link.LABEL, g + 4, g, "task 64", "task"),
        link(Link.LABEL, g + 5, g, "device_time", "device_time"),
        link(Link.LABEL, g + 8, g, failure, "failed"),
    ]
    messages = [
        Entity(g),
        link(Link.LABEL, g + 1, g, name, "type"),
        link(Link.RETENTION, g + 2, head, g, "child"),
        link(Link.RETENTION, g + 3, subject, g, "execution_of"),
        *further[:2],
        Event(start, thread, g + 6),
        link(Link.EXECUTION, g + 7, g, g + 6, "ARMNN_PROFILING_SOL"),
        further[2],
        Event(end, thread, g + 9),
        link(Link.EXECUTION, g + 10, g, g + 9, "ARMNN_PROFILING_EOL"),
    ]
    expected = Timeline(tuple(each for each in messages if not (plain and each in further)))
    assert encoded(kernel, records) == (encode(expected), 1, 0, g)


@given(
    st.integers(-(2**63), 2**63 - 1), st.floats(), st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=256)
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_attributes_agree_with_the_schema(kernel, integer, fraction, text):
    queue = kernel.Queue(100, 1.0)
    with queue.site(INFERENCE, 1, 1, 1, -1).open(attributes={"i": integer, "f": fraction, "s": text, "b": True}):
        pass
    records, guid = queue.take(100), 1 << 40
    spelt = {"i": str(integer), "f": repr(fraction), "s": text, "b": "true"}
    expected = encode(Attributes(tuple(Attribute(kind, guid, kind, value) for kind, value in spelt.items())))
    without = bytearray()
    size = kernel.encode(records, 0, {}, without, False)[0]
    assert encoded(kernel, records)[0] == expected + without[:size]
    assert encoded(kernel, records, floor=guid + 1)[0] == b""


def test_a_workload_agrees_with_the_schemas(kernel):
    messages = (
        Entity(100),
        link(Link.LABEL, 101, 100, "workload", "type"),
        Label(7, "CpuRef"),
        link(Link.LABEL, 102, 100, 7, "backendId"),
        link(Link.RETENTION, 103, 55, 100, "child"),
    )
    assert encoded(kernel, RECORD.pack(100, 100, 7, 55, 0, 0, WORKLOAD, 0, 0))[0] == encode(Timeline(messages))


@given(st.text(st.characters(min_codepoint=1, max_codepoint=127)), st.integers(0, 2**64 - 1))
def test_the_struct_formats_agree_with_the_schemas(text, number):
    assert packing.label(number, text) == encode_message(Label(number, text))
    assert packing.entity(number) == encode_message(Entity(number))
    assert packing.event(number, 2, 3) == encode_message(Event(number, 2, 3))
    assert packing.link(3, number, 4, 5, 6) == encode_message(Relationship(Link.LABEL, number, 4, 5, 6))
    assert packing.HEADER.pack(packing.TIMELINE, len(text)) + text.encode() == frame(PacketType.TIMELINE, text.encode())
    assert packing.PACKET_SIZE == ARMNN_BUFFER_SIZE


@pytest.mark.parametrize(
    ("records", "error"),
    [
        (bytes(47), ValueError),
        (RECORD.pack(1, 1, 0, 0, 0, 0, 6, 0, 0), IndexError),
        (RECORD.pack(1, 1, 0, 0, 0, 0, 0, LANES + 1, 0), IndexError),
        (RECORD.pack(1, 1, 9, 0, 0, 0, WORKLOAD, 0, 0), KeyError),
    ],
    ids=["cut", "kind", "lane", "label"],
)
def test_the_encoder_refuses_a_bad_record(kernel, records, error):
    with pytest.raises(error):
        encoded(kernel, records)


guids = st.integers(0, 20) | st.integers(0, 2**63)
any_record = st.builds(
    RECORD.pack,
    guids,
    guids,
    st.sampled_from([0, *LABELS]),
    guids,
    guids,
    st.integers(0, 2**32 - 1),
    st.integers(0, WORKLOAD),
    st.integers(0, LANES),
    st.booleans(),
)


@given(st.lists(any_record, max_size=12), st.integers(1, 20), st.integers(0, 10), st.booleans())
def test_the_encoders_are_equal(compiled, records, repeats, floor, compact):
    data = b"".join(repeats * record for record in records)
    assert encoded(compiled, data, floor, compact) == encoded(span_encoder, data, floor, compact)


@pytest.mark.parametrize("seed", range(12))
def test_the_encoders_are_equal_on_full_compact_packets(compiled, seed):
    data = random_records(random.Random(seed), 2000)
    assert encoded(compiled, data, compact=True) == encoded(span_encoder, data, compact=True)


KEYS = ["k", "k" * 70, "é", "", 5]
VALUES = [
    0,
    -(2**63),
    2**63,
    0.1,
    True,
    None,
    "",
    "x" * 28,
    "y" * 300,
    "\0",
    "\ud800é",
    1e300,
    False,
    b"b",
    7,
    "z" * 256,
]


class Machine:
    """Plays any sequence of calls, sensible or not, on one kernel. Contexts stand for tasks."""

    def __init__(self, module, capacity, rate):
        self.queues = [module.Queue(capacity, rate), module.Queue(100, 1.0)]
        self.log, self.spans, self.contexts, self.context = [], [], [contextvars.Context()], 0
        main, other = self.queues
        self.sites = [
            main.site(EXECUTION, 1, 2, 3, -1),
            main.site(INFERENCE, 1, 1, 1, -1),
            main.site(EXECUTION, 0, 4, 4, -1),
            main.site(EXECUTION, 1, 5, 7, 0),
            main.site(LOAD, 1, 1, 1, -1),
            main.site(INFERENCE, 9, 9, 9, -1),
            other.site(EXECUTION, 0, 2, 2, -1),
        ]
        main.find_failure = lambda kind: len(kind.__name__)

    def step(self, action, a, b):
        self.contexts[self.context].run(getattr(self, action), a, b)
        self.log.append(
            [(len(q), q.recorded, q.dropped, q.sampled_out, q.next_guid, q.lanes_used) for q in self.queues]
        )

    def pick(self, number):
        return self.spans[-1 - number % len(self.spans)] if self.spans else None

    def enter(self, site, _, **options):
        self.spans.append(self.sites[site % len(self.sites)].open(**options).__enter__())

    def run(self, site, _):
        with self.sites[site % 4].open():
            pass

    def enter_under(self, site, parent):
        self.enter(site, 0, parent=self.pick(parent))

    def enter_timed(self, site, end):
        self.enter(site, 0, start_ns=1, end_ns=end or None if end != 7 else 0, device_time=end % 2)

    def enter_with(self, site, value):
        self.enter(site, 0, attributes={"first": VALUES[value], "second": VALUES[value + 8]})

    def set(self, span, value):
        if self.spans:
            self.pick(span).set(KEYS[span % len(KEYS)], VALUES[value + 8 * (span % 2)])

    def set_first(self, site, value):
        span = self.sites[site % len(self.sites)].open(attributes=[None, {"given": 1}, [("pair", 2)], 3][value % 4])
        span.set("early", VALUES[value])
        self.spans.append(span.__enter__())

    def enter_again(self, span, _):
        if self.spans:
            self.pick(span).__enter__()

    def leave(self, span, how):
        if self.spans:
            self.pick(span).__exit__([None, None, KeyError, GeneratorExit][how % 4], None, None)

    def forget(self, span, _):
        if self.spans:
            self.spans.remove(self.pick(span))

    def spawn(self, *_):
        self.contexts.append(contextvars.copy_context())

    def switch(self, context, _):
        self.context = context % len(self.contexts)

    def take(self, most, _):
        for queue in self.queues:
            # The clock gives large times, and the test small ones.
            records = RECORD.iter_unpack(queue.take(most))
            self.log += [r if r[6] == ATTRIBUTE else (*r[:4], min(r[4], 100), *r[5:]) for r in records]

    def configure(self, what, value):
        queue = self.queues[0]
        if what == 0:
            queue.active = bool(value % 2)
        elif what == 1:
            self.sites[value % 4].unloaded = True
        elif what == 2:
            self.sites[1].boundary = (self.sites[3],)
        elif what == 3:
            queue.job, queue.on_job = value % 3, lambda *job: self.log.append(job)
        elif what == 4:
            queue.wait = lambda: bool(queue.take(1))
        elif what == 5 and value < 4:
            queue.reset()
        elif what == 6 and value == 0:
            queue.close()


ACTIONS = [*4 * ["enter"], *3 * ["leave", "run"], *2 * ["switch", "configure"]]
ACTIONS += ["enter_under", "enter_timed", "enter_again", "forget", "spawn", "take", "enter_with", "set", "set_first"]
steps = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 7), st.integers(0, 7)), min_size=15, max_size=80)


def play(module, capacity, rate, steps):
    machine = Machine(module, capacity, rate)

    class Asyncio:
        """Makes every context but the first a task."""

        _get_running_loop = staticmethod(lambda: machine.context)
        current_task = staticmethod(lambda _: machine.contexts[machine.context])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slow_paths, "_modules", {"asyncio": Asyncio})
        for step in [*steps, ("take", 10_000, 0)]:
            machine.step(*step)
    for queue in machine.queues:
        queue.close()
    return machine.log


@settings(max_examples=300)
@given(st.sampled_from([6, 16, 1000]), st.sampled_from([1.0, 0.5]), steps)
def test_the_kernels_are_equal(compiled, capacity, rate, steps):
    assert play(compiled, capacity, rate, steps) == play(twin, capacity, rate, steps)


def test_the_queue_keeps_its_order_over_many_chunks(kernel):
    queue, times = kernel.Queue(10_000, 1.0), []
    site = queue.site(EXECUTION, 0, 1, 1, -1)
    for number in range(6000):
        with site.open(start_ns=2 * number, end_ns=2 * number + 1):
            pass
        if number % 512 == 511:
            times += [record[4] for record in RECORD.iter_unpack(queue.take(number % 5 * 512 + number % 3 - 1))]
    times += [record[4] for record in RECORD.iter_unpack(queue.take(10_000))]
    assert times == list(range(12_000))


def test_spans_leak_no_references(kernel):
    queue = kernel.Queue(10, 1.0)
    site = queue.names["name"] = queue.site(INFERENCE, 1, 1, 1, -1)
    queue.find_failure = queue.find_name = callback = lambda _: 1

    given = {"key": (value := object())}

    def work():
        for _ in range(100):
            with (
                pytest.raises(KeyError),
                site.open(attributes=given) as outer,
                outer,
                queue.span(name="name", parent=outer),
            ):
                raise KeyError
            outer.set("key", value)
            site.open().set("key", value)
            queue.take(3)

    def counts():
        contextvars.Context().run(work)
        gc.collect()
        return list(map(sys.getrefcount, (queue, site, callback, KeyError, given, value)))

    assert counts() == counts()
    queue.close()


def test_a_fault_in_a_callback_stays_in_the_compiled_kernel(compiled):
    """A span that ends at the recursion limit cannot call Python to name its exception."""

    def overflow(_):
        raise RecursionError

    queue = compiled.Queue(10, 1.0)
    queue.find_failure = queue.find_name = overflow
    with pytest.raises(KeyError), queue.site(EXECUTION, 0, 1, 1, -1).open(), queue.span("new"):
        raise KeyError
    assert [record[3] for record in RECORD.iter_unpack(queue.take(9))] == [1, static_guid("failed")]
    queue.close()
