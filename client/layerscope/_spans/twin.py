"""Spans and their queue: the Python twin of the compiled kernel, and the statement of its rules.

Nothing here takes a lock, since a finalizer or a signal handler may record a span in the middle of another.
Each change to shared state is one statement without a call, which the GIL keeps whole. Without a GIL,
`twin_lock.py` does.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic_ns
from typing import Any, TypeVar

from layerscope._spans.slow_paths import (
    MEASURED,
    current_task,
    decorate,
    read_options,
    spell_attribute,
    warn_of_lost_attribute,
)
from layerscope._spans.twin_usage import Reading, reading_at, used_since
from layerscope_protocol.attributes import Kind
from layerscope_protocol.span_records import (
    ATTRIBUTE,
    END,
    EXECUTION,
    FIRST_GUID,
    GUID_STRIDE,
    INFERENCE,
    LANES,
    LOAD,
    PIECE,
    PIECE_TEXT,
    RECORD,
    WORKLOAD,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KEPT, _DROPPED, _SAMPLED_OUT, _SKIPPED = range(4)
_NEW, _OPEN, _HIDDEN, _ENDED = range(4)
"""A hidden span is open, but later spans do not nest in it."""
_SIZE = RECORD.size
_GOLDEN_STEP = 0x9E3779B9
"""2**32 over the golden ratio. Its multiples spread evenly, and fall into step with no periodic workload."""
_pack = RECORD.pack
# The same record, its last four fields as one. A native long packs in half the time of a standard integer.
_pack_words = struct.Struct("@6L" if struct.pack("@L", 1) == struct.pack("<Q", 1) else "<6Q").pack
_KIND_SHIFT, _LANE_SHIFT = 32, 40

# The span that a context entered last. Ending a span leaves this alone, so that it may end in any context.
_latest: ContextVar[Span | None] = ContextVar("layerscope span", default=None)


class _Thread(threading.local):
    """The calling thread's id, which is asked of the system once."""

    def __init__(self) -> None:
        self.id = threading.get_native_id() & 0xFFFFFFFF


class Queue:
    """The records that wait for the sender, and the counts of spans.

    `capacity` is in records. The end of an admitted span is taken even beyond it, and an empty queue
    takes any start.
    """

    def __init__(self, capacity: int, sample_rate: float, /) -> None:
        self.capacity = capacity
        self.active = True
        self.closed = False
        self.measures_usage = False
        """Whether each inference says what its thread used."""
        self.recorded = self.dropped = self.sampled_out = 0
        self.next_guid = FIRST_GUID
        self.lanes_used = 0
        self.names: dict[str, Site] = {}
        self.find_name: Callable[[object], Site] | None = None
        """For a name that is not in `names`."""
        self.find_failure: Callable[[type], int] | None = None
        """Gives the label for an exception's type."""
        self.wait: Callable[[], bool] | None = None
        """Waits a little for room, and says whether to look again."""
        self.on_use: Callable[[], None] | None = None
        """Called before each span, for as long as it is set."""
        self.on_job: Callable[[int, bool], None] | None = None
        """Called around each span of the entity `job`, or each inference if that is 0. True means after."""
        self.job = 0
        self._threshold = int(sample_rate * (1 << 32))
        self._forget()

    def __len__(self) -> int:
        return len(self._records) // _SIZE

    def site(self, kind: int, network: int, entity: int, subject: int, slot: int, /) -> Site:
        return Site(self, kind, network, entity, subject, slot)

    def span(self, name: str, **options: Any) -> Span:
        site = self.names.get(name) if type(name) is str else None
        if site is None and (find := self.find_name):
            site = find(name)
        return _new_span(site, _Details(*read_options(**options)) if options else None)

    def take(self, most: int, /) -> bytes:
        """Remove the oldest records, and more if an attribute would be cut in two. Only one thread may take."""
        size = min(max(most, 0), len(self)) * _SIZE
        while size and self._records[size - 4] == ATTRIBUTE and self._records[size - 1]:
            size += _SIZE
        records = bytes(self._records[:size])
        del self._records[: len(records)]
        return records

    def close(self) -> None:
        """Admit no more spans, and let go of the callbacks. What is queued can still be taken."""
        self.closed = True
        self.names.clear()
        self.find_name = self.find_failure = self.wait = self.on_use = self.on_job = None

    def reset(self) -> None:
        """Forget every record, count and open span, as a forked child must."""
        self.recorded = self.dropped = self.sampled_out = 0
        self.active = True
        self.on_job = None
        self._forget()

    def _forget(self) -> None:
        # A span knows by this object's identity whether it began before the last reset.
        self._records = bytearray()
        self._free_lanes = set(range(1, LANES))
        self._thread = _Thread()

    def _has_room(self, count: int, outermost: bool) -> bool:
        while not self.closed:
            # The last eighth is for the inferences under way, so that they stay whole.
            limit = self.capacity - self.capacity // 8 if outermost else self.capacity
            if len(self) + count <= limit or not self._records:
                return True
            if not ((wait := self.wait) and wait()):
                break
            self._let_others_run()
        return False

    @staticmethod
    def _let_others_run() -> object:
        """Waiting has released the GIL. `twin_lock.py` has more to do."""
        return None

    def _take_lane(self) -> int:
        try:
            self._free_lanes.remove(lane := min(self._free_lanes))
        except (KeyError, ValueError, RuntimeError):
            lane = LANES  # None is free, or another thread was quicker.
        self.lanes_used = lane if lane > self.lanes_used else self.lanes_used
        return lane


class Site:
    """What spans are made of: a layer, a name, or a network's inferences or loading.

    `subject` is what they are executions of. An input or output layer has a `slot` in its network's
    `boundary`, and a new workload for each inference; its `subject` is its backend's label. Others have -1.
    """

    def __init__(self, queue: Queue, kind: int, network: int, entity: int, subject: int, slot: int) -> None:
        self.queue = queue
        self.kind = kind
        self.network = network
        self.entity = entity
        self.subject = subject
        self.slot = slot
        self.boundary: tuple[Site, ...] = ()
        self.unloaded = False
        self.on_parents_thread = False
        """Its spans are recorded afterwards, by any thread, and ran on that of the parent which they are given."""
        self._plain = kind == EXECUTION and slot < 0
        self._phase = 0

    def open(self, **options: Any) -> Span:
        span = Span()
        span._site, span._state = self, _NEW
        span._details = _Details(*read_options(**options)) if options else None
        return span


class _Inference:
    """An inference or a load, whose fate the spans inside it share."""

    __slots__ = ("around", "fate", "guid", "head", "network", "open", "root", "workloads")

    def __init__(self, network: int, fate: int, head: int, around: _Inference | None) -> None:
        self.network, self.fate, self.head, self.around = network, fate, head, around
        self.guid = self.root = self.workloads = 0
        self.open = True


class _Place:
    """Where a span is. Plain spans share that of the span around them."""

    __slots__ = ("end_word", "inference", "lane", "records", "root", "start_word", "task", "thread")

    def __init__(self, queue: Queue) -> None:
        self.records, self.thread, self.task = queue._records, queue._thread.id, current_task()
        self.inference: _Inference | None = None
        self.lane = self.root = self.start_word = self.end_word = 0


class _Details:
    """What a plain span goes without. `again` has stand-ins, for a span that is entered more than once."""

    def __init__(
        self,
        parent: object = None,
        start: int = MEASURED,
        end: int = MEASURED,
        device: bool = False,
        valid: bool = True,
        attributes: dict[Any, Any] | None = None,
    ) -> None:
        self.options = parent, start, end, device, valid
        self.attributes = attributes
        self.usage: tuple[Reading, int] | None = None
        """At an inference's start, with the time of that."""
        self.again: list[Span] = []
        self.head = 0
        self.owns_lane = self.job = self.spoiled = False


class Span:
    """A context manager that times its block, or a decorator that times each call."""

    __slots__ = ("_details", "_ended_at", "_guid", "_inner", "_outer", "_place", "_site", "_state")
    _site: Site | None
    _details: _Details | None
    _state: int
    _guid: int
    _ended_at: int
    _outer: Span | None
    _inner: Span | None
    """The open span that the same task entered inside this one."""
    _place: _Place

    def __call__(self, function: _Function, /) -> _Function:
        site = self._site
        attributes = self._details and self._details.attributes
        timed: _Function = decorate(None if site is None or site.queue.closed else site.open, function, attributes)
        return timed

    def set(self, key: str, value: str | float | bool | None, /) -> None:
        """Give the span an attribute: before it starts, while it is open, or after it has ended."""
        if self._site is None:
            return
        if self._state:
            self._add_attribute(self._site.queue, key, value)
        elif type(key) is str:
            details = self._details = self._details or _Details()
            details.attributes = {**(details.attributes or {}), key: value}

    def _add_attribute(self, queue: Queue, key: object, value: object) -> None:
        """A span that lacks an attribute must not pass for whole, any more than one that lacks a child."""
        is_sent = self._guid and not queue.closed and self._place.records is queue._records
        if not is_sent or not (spelt := spell_attribute(key, value)):
            return
        pieces = self._pieces(*spelt)
        if queue._has_room(len(pieces) // _SIZE, False):
            self._place.records += pieces
            return
        warn_of_lost_attribute()
        if self._state != _ENDED:
            if self._details and self._place.inference is None:
                self._details.spoiled = True
            _spoil(self._place.inference)

    def _pieces(self, kind: bytes, text: bytes) -> bytes:
        guid, root, starts = self._guid, self._place.root, range(0, len(text), PIECE_TEXT)
        return b"".join(
            PIECE.pack(guid, root, text[at:], ATTRIBUTE, min(len(text) - at, PIECE_TEXT), kind, at != starts[-1])
            for at in starts
        )

    def _add_usage(self, queue: Queue, before: Reading, start_ns: int, end_ns: int) -> None:
        """It is left out rather than waited for."""
        for key, value in used_since(before, start_ns, end_ns).items():
            if len(queue) < queue.capacity:
                self._place.records += self._pieces(Kind.USAGE.encode(), b"%b\0%d" % (key.encode(), value))

    def __enter__(self) -> Span:
        site = self._site
        if site is None or (queue := site.queue).closed:
            return self
        outer = _latest.get()
        while outer is not None and outer._state != _OPEN:
            outer = outer._outer
        # A shortcut for the plain span: an execution in an inference that goes well, on its parent's task.
        if (
            outer is None
            or self._state
            or self._details is not None
            or not site._plain
            or site.unloaded
            or queue.on_job is not None
            or (records := (place := outer._place).records) is not queue._records
            or place.inference is None
            or place.inference.fate
            or not outer._guid
            or len(records) >= queue.capacity * _SIZE
            or place.thread != queue._thread.id
            or place.task != current_task()
        ):
            return self._enter(site, outer)
        queue.recorded += 1
        queue.next_guid = (guid := queue.next_guid) + GUID_STRIDE
        self._guid = guid
        self._place = place
        self._outer = outer
        self._inner = None
        self._state = _OPEN
        outer._inner = self
        _latest.set(self)
        records += _pack_words(guid, place.root, outer._guid, site.subject, monotonic_ns(), place.start_word)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object, /) -> None:
        state, site, details = self._state, self._site, self._details
        if not state or site is None:
            return None
        end = monotonic_ns()
        if details is not None and details.again:
            return details.again.pop().__exit__(kind, error, traceback)
        if state == _ENDED:
            return None
        if details is not None and (times := details.options)[1] >= 0:
            end = times[2] if times[2] >= 0 else max(end, times[1])
        self._ended_at = end
        self._state = _ENDED
        # What is still open inside, such as a suspended generator's span, is no parent for what follows.
        inner = self._inner
        while inner is not None and inner._state == _OPEN:
            inner._state, inner = _HIDDEN, inner._inner
        outer = self._outer
        if outer is not None and outer._inner is self:
            outer._inner = None
        while outer is not None and outer._state != _OPEN:
            self._outer = outer = outer._outer

        place, queue = self._place, site.queue
        inference = place.inference
        if site.kind and inference is not None:
            inference.open = False
        if not self._guid or queue.closed or (records := place.records) is not queue._records:
            return None
        if not (inference.fate if inference is not None else details is not None and details.spoiled):
            if details is not None and details.usage and place.thread == queue._thread.id:
                self._add_usage(queue, *details.usage, end)
            failure = 0
            if kind is not None and kind is not GeneratorExit and (find := queue.find_failure):
                failure = find(kind)
            records += _pack_words(self._guid, place.root, 0, failure, end, place.end_word)
        else:
            queue.dropped += 1
        if details is not None:
            if details.owns_lane:
                queue._free_lanes.add(place.lane)
            if details.job and (on_job := queue.on_job):
                on_job(site.entity, True)
        return None

    def _enter(self, site: Site, outer: Span | None) -> Span:
        queue = site.queue
        if on_use := queue.on_use:
            on_use()
        details = self._details = self._details or _Details()
        if self._state:
            details.again.append(again := _new_span(site, _Details(*details.options, details.attributes)).__enter__())
            return again
        given_parent, start, _, device, valid = details.options
        place = _Place(queue)
        if isinstance(given_parent, Span) and site.on_parents_thread and given_parent._guid:
            place.thread = given_parent._place.thread
        head, root, inference = _nest(site, outer, given_parent, MEASURED if device else start)
        fresh = _workloads_needed(site, inference)
        fate = _decide(site, inference, 1 + len(fresh), valid)

        place.inference = _Inference(site.network, fate, head, inference) if site.kind else inference
        details.head = head
        self._guid, self._place, self._outer, self._inner, self._state = 0, place, outer, None, _OPEN
        if outer is not None and (outer._place.task, outer._place.thread) == (place.task, place.thread):
            outer._inner = self
        _latest.set(self)
        if fate != _KEPT:
            return self

        if (on_job := queue.on_job) and _is_job(site, queue.job):
            details.job = True
            on_job(site.entity, False)
        if place.task:
            if outer and outer._place.task == place.task and outer._place.records is place.records:
                place.lane = outer._place.lane
            if not place.lane:
                place.lane = queue._take_lane()
                details.owns_lane = place.lane != LANES
        size = GUID_STRIDE * (1 + len(fresh))
        queue.next_guid = (guid := queue.next_guid) + size
        self._guid, place.root = guid, root or guid
        place.start_word = place.thread | place.lane << _LANE_SHIFT
        place.end_word = place.thread | END << _KIND_SHIFT
        for number, layer in enumerate(fresh, 1):
            workload = guid + number * GUID_STRIDE
            queue._records += _pack(workload, place.root, layer.subject, layer.entity, 0, 0, WORKLOAD, 0, 0)
        subject = site.subject
        if site.kind and place.inference:
            place.inference.guid = place.inference.head = guid
            place.inference.root, place.inference.workloads = place.root, len(fresh)
        elif site.slot >= 0:
            # An input's or output's workload is numbered after the span that declared it.
            subject = inference.guid + (1 + site.slot) * GUID_STRIDE if inference and not fresh else guid + GUID_STRIDE
        if start < 0:
            start = monotonic_ns()
            if site.kind == INFERENCE and queue.measures_usage:
                reading = reading_at(start)
                details.usage = reading, (start := monotonic_ns())
        queue._records += _pack(guid, place.root, head, subject, start, place.thread, site.kind, place.lane, device)
        for key, value in list(details.attributes.items()) if details.attributes else ():
            self._add_attribute(queue, key, value)
        return self


def _new_span(site: Site | None, details: _Details | None) -> Span:
    """In place of `__init__`, which takes twice as long."""
    span = Span()
    span._site, span._details, span._state = site, details, _NEW
    return span


def _nest(site: Site, outer: Span | None, given: object, host_start: int) -> tuple[int, int, _Inference | None]:
    """The head of a new span's child link, and the root and inference that it belongs to.

    A parent that has ended keeps only a child that ran inside it, on the host. Any other joins its inference.
    """
    records, parent = site.queue._records, outer
    if isinstance(given, Span):
        parent = given if given._state and given._place.records is records else None
    else:
        while parent is not None and (parent._state != _OPEN or parent._place.records is not records):
            parent = parent._outer
    if parent is None:
        return 0, 0, None
    inference = parent._place.inference
    head = parent._guid or (parent._details.head if parent._details else 0)
    if inference is None:
        return head, 0, None
    if parent._state == _ENDED and not (parent._guid and 0 <= host_start < parent._ended_at):
        head = inference.head
    # An inference started by a task that outlives another inference is one in its own right.
    return (head, 0, None) if site.kind and not inference.open else (head, inference.root, inference)


def _is_job(site: Site, job: int) -> bool:
    """Whether counters are captured around the site's spans. A `job` of 0 stands for every inference."""
    if not job:
        return site.kind == INFERENCE
    return site.kind != LOAD and site.entity == job


def _workloads_needed(site: Site, inference: _Inference | None) -> tuple[Site, ...]:
    """The input and output layers whose workloads a new span must declare."""
    if site.slot < 0:
        return site.boundary
    declared = inference and inference.network == site.network and site.slot < inference.workloads
    return () if declared else (site,)


def _decide(site: Site, inference: _Inference | None, records: int, valid: bool) -> int:
    """Choose a span's fate, and count it."""
    queue = site.queue
    if inference is not None:
        fate = _SKIPPED if site.unloaded and inference.network != site.network else inference.fate
    elif site.unloaded or not queue.active:
        fate = _SKIPPED
    elif site.kind == INFERENCE:
        phase, site._phase = site._phase, (site._phase + _GOLDEN_STEP) & 0xFFFFFFFF
        fate = _KEPT if phase < queue._threshold else _SAMPLED_OUT
    else:
        fate = _KEPT
    queue.recorded += fate <= _DROPPED
    queue.dropped += fate == _DROPPED
    queue.sampled_out += fate == _SAMPLED_OUT
    if fate != _KEPT:
        return fate
    admitted = False
    try:
        admitted = valid and queue._has_room(records, inference is None)
    finally:
        queue.dropped += not admitted
        if valid and not admitted:
            _spoil(inference)
    return _KEPT if admitted else _DROPPED


def _spoil(inference: _Inference | None) -> None:
    """An inference with a part missing must not pass for whole, so it gets no end. Nor do those around it."""
    while inference is not None and inference.open:
        inference.fate, inference = _DROPPED, inference.around
