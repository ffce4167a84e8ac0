"""The ingest kernel in plain Python: scans timeline packets and pairs their messages into spans.

`kernel/*.c` does the same, step for step, and a property test holds the two equal.
"""

import struct
from array import array
from dataclasses import dataclass
from typing import NamedTuple

from layerscope_protocol import compact
from layerscope_protocol.framing import HEADER_SIZE, MAX_BODY, PacketType
from layerscope_protocol.messages import Link
from layerscope_protocol.span_encoder import messages_of
from layerscope_server.timeline.codes import (
    DEFINITION_TAGS,
    ENTITY_TYPES,
    EVENT_TYPE,
    MAX_ROLES,
    NONE,
    SPAN_COLUMNS,
    SPAN_TAGS,
    Counts,
    Fact,
    Flag,
    MessageId,
    Pool,
    Role,
    SpanKind,
    StateHeader,
)
from layerscope_server.timeline.twin_nodes import Node, Nodes

_MAX_TIME = (1 << 63) - 1  # the tables hold times as signed integers


class SpanRow(NamedTuple):
    """A finished span, with the columns of `SPAN_COLUMNS`."""

    kind: int
    failed: bool
    device_time: bool
    id: int
    network: int
    layer: int
    inference: int
    parent: int
    thread: int
    task: int
    start_ns: int
    duration_ns: int
    children_ns: int


@dataclass(slots=True)
class _HeldEvent:
    """An event that waits for the link to its span."""

    guid: int
    time: int
    thread: int


@dataclass(slots=True)
class _Tally:
    """Nodes, counted by what they are."""

    inferences: int = 0
    executions: int = 0
    events: int = 0

    def add(self, node: Node) -> None:
        if node.type == Role.INFERENCE:
            self.inferences += 1
        elif node.is_span:
            self.executions += 1
        elif node.type == EVENT_TYPE:
            self.events += 1


def _message_bodies(prefix: str, thread_id_size: int) -> dict[int, struct.Struct]:
    """For each message's id, the fields that follow it."""
    thread = "I" if thread_id_size == 4 else "Q"
    formats = {
        MessageId.LABEL: "QI",
        MessageId.ENTITY: "Q",
        MessageId.EVENT_CLASS: "QQ",
        MessageId.RELATIONSHIP: "IQQQQ",
        MessageId.EVENT: f"Q{thread}Q",
    }
    return {message: struct.Struct(f"{prefix}4x{fields}") for message, fields in formats.items()}


class Ingest:
    """One stream's kernel. `texts` is `ROLE_TEXTS`, and `state` is empty or what `state` gave."""

    def __init__(
        self, texts: tuple[bytes, ...], max_open: int, max_spent: int, max_intervals: int, state: bytes
    ) -> None:
        self._role_of_text = {text: role for role, text in enumerate(texts, 1)}
        self._bounds = {Pool.OPEN: max_open, Pool.SPENT: max_spent}
        self._max_intervals = max_intervals
        self._roles: dict[int, int] = {}
        self._nodes = Nodes()
        # An event's link nearly always comes next, so the latest waits here.
        self._event: _HeldEvent | None = None
        self._lost = _Tally()
        self._facts = array("Q")
        self._inference_rows: list[SpanRow] = []
        self._other_rows: list[SpanRow] = []
        if state:
            self._restore(state)

    def scan(self, data: memoryview, at: int, big_endian: bool, thread_id_size: int) -> tuple[int, bytes]:
        """Read whole timeline and compact packets from `at`. Gives where they stop, and the facts found in them."""
        prefix = ">" if big_endian else "<"
        header = struct.Struct(prefix + "II")
        word, bodies = struct.Struct(prefix + "I"), _message_bodies(prefix, thread_id_size)
        self._facts = array("Q")
        self._last_label: tuple[int, bytes] | None = None
        while at + HEADER_SIZE <= len(data):
            word0, length = header.unpack_from(data, at)
            end = at + HEADER_SIZE + length
            if word0 not in (PacketType.TIMELINE, PacketType.SPANS) or length > MAX_BODY or end > len(data):
                break
            if word0 == PacketType.SPANS:
                self._compact(bytes(data[at + HEADER_SIZE : end]), at + HEADER_SIZE)
            elif (stop := self._messages(data, at + HEADER_SIZE, end, word, bodies)) < end:
                self._tell(Fact.UNREADABLE, stop, end)
            at = end
        return at, self._facts.tobytes()

    def _compact(self, body: bytes, at: int) -> None:
        """As the messages that it stands for."""
        word, bodies = struct.Struct("<I"), _message_bodies("<", 4)
        try:
            for edge in compact.edges_in(body):
                messages = messages_of(*edge)
                self._messages(memoryview(messages), 0, len(messages), word, bodies)
        except compact.UnreadableError:
            self._tell(Fact.UNREADABLE, at, at + len(body), 1)

    def take(self, inferences: bool, /) -> list[bytes]:
        """The inferences that have finished since the last call, or all other spans, by column."""
        rows = self._inference_rows if inferences else self._other_rows
        columns = [array(code, [row[i] for row in rows]).tobytes() for i, code in enumerate(SPAN_COLUMNS.values())]
        rows.clear()
        return columns

    def waiting(self) -> int:
        """How many spans there are to take."""
        return len(self._inference_rows) + len(self._other_rows)

    def forget(self, guids: bytes, /) -> None:
        """Drop these networks and layers, given as 64-bit words, and the layers' lasting workloads."""
        pinned = self._nodes.pools[Pool.PINNED]
        for node in filter(None, map(pinned.get, array("Q", guids))):
            node.flags |= Flag.FORGOTTEN
        for node in pinned.values():
            if node.type == Role.WORKLOAD and (layer := self._nodes.get(node.layer)):
                node.flags |= layer.flags & Flag.FORGOTTEN
        for node in [node for node in pinned.values() if node.flags & Flag.FORGOTTEN]:
            self._nodes.remove(node)

    def counts(self) -> tuple[int, ...]:
        """The fields of `Counts`. The compiled kernel gives them as a plain tuple."""
        waiting = _Tally(events=int(self._event is not None))
        for node in self._nodes.pools[Pool.OPEN].values():
            waiting.add(node)
        return Counts(
            evicted_inferences=self._lost.inferences,
            evicted_executions=self._lost.executions,
            stray_events=self._lost.events,
            open_inferences=waiting.inferences,
            open_executions=waiting.executions,
            open_events=waiting.events,
            pinned=len(self._nodes.pools[Pool.PINNED]),
        )

    def state(self) -> bytes:
        """What a new kernel needs to go on from here, as little-endian 64-bit words."""
        event = self._event or _HeldEvent(guid=0, time=0, thread=0)
        header = StateHeader(
            evicted_inferences=self._lost.inferences,
            evicted_executions=self._lost.executions,
            stray_events=self._lost.events,
            event_held=int(self._event is not None),
            event_guid=event.guid,
            event_time=event.time,
            event_thread=event.thread,
            roles=len(self._roles),
        )
        words = list(header)
        for guid, role in self._roles.items():
            words += guid, role
        words += self._nodes.words()
        return struct.pack(f"<{len(words)}Q", *words)

    def _restore(self, state: bytes) -> None:
        try:
            words = struct.unpack(f"<{len(state) // 8}Q", state)
            roles_at = len(StateHeader._fields)
            header = StateHeader(*words[:roles_at])
            self._lost = _Tally(header.evicted_inferences, header.evicted_executions, header.stray_events)
            if header.event_held:
                self._event = _HeldEvent(header.event_guid, header.event_time, header.event_thread)
            nodes_at = roles_at + 2 * header.roles
            pairs = words[roles_at:nodes_at]
            self._roles = dict(zip(pairs[::2], pairs[1::2], strict=True))
            self._nodes.restore(words[nodes_at:])
        except (struct.error, IndexError, TypeError, ValueError):
            raise ValueError("the ingest state is damaged") from None

    def _messages(
        self, data: memoryview, at: int, end: int, word: struct.Struct, bodies: dict[int, struct.Struct]
    ) -> int:
        """Gives the position of the first message that cannot be read, or `end`."""
        while at + word.size <= end:
            (message,) = word.unpack_from(data, at)
            body = bodies.get(message)
            if body is None or (following := at + body.size) > end:
                break
            if message == MessageId.RELATIONSHIP:
                kind, guid, head, tail, attribute = body.unpack_from(data, at)
                if kind > Link.LABEL:
                    break
                self._relationship(kind, guid, head, tail, attribute)
            elif message == MessageId.EVENT:
                time, thread, guid = body.unpack_from(data, at)
                self._hold_event(time, thread, guid)
            elif message == MessageId.LABEL:
                guid, length = body.unpack_from(data, at)  # the length counts the NUL, and not the padding
                text_at = following
                following += (length + 3) & ~3
                if following > end:
                    break
                self._label(guid, bytes(data[text_at : text_at + max(length - 1, 0)]), text_at)
            elif message == MessageId.EVENT_CLASS:
                guid, name = body.unpack_from(data, at)
                self._give_role(guid, self._roles.get(name, 0))
            at = following
            for pool, bound in self._bounds.items():
                while len(self._nodes.pools[pool]) > bound:
                    self._abandon(next(iter(self._nodes.pools[pool].values())))
        return at

    def _tell(self, fact: Fact, first: int, second: int, third: int = 0) -> None:
        self._facts.extend((fact, first, second, third))

    def _label(self, guid: int, text: bytes, text_at: int) -> None:
        # Arm NN declares the backend's name again for every input and output of every inference.
        if (guid, text) != self._last_label:
            self._last_label = guid, text
            self._give_role(guid, self._role_of_text.get(text, 0))
            self._tell(Fact.LABEL, guid, text_at, len(text))

    def _give_role(self, guid: int, role: int) -> None:
        if role and (guid in self._roles or len(self._roles) < MAX_ROLES):
            self._roles[guid] = role

    def _hold_event(self, time: int, thread: int, guid: int) -> None:
        if self._event:
            node = self._nodes.obtain(self._event.guid)
            if not node.type:
                node.type, node.start, node.thread = EVENT_TYPE, self._event.time, self._event.thread
        self._event = _HeldEvent(guid, time, thread)

    def _relationship(self, kind: int, guid: int, head: int, tail: int, attribute: int) -> None:
        role = self._roles.get(attribute, 0)
        if kind == Link.LABEL:
            self._tag(head, tail, role)
        elif kind == Link.EXECUTION:
            self._mark(head, tail, role)
        elif kind == Link.RETENTION and (node := self._nodes.get(tail)):
            self._retain(guid, head, node, role)

    def _tag(self, guid: int, label: int, role: int) -> None:
        if role == Role.TYPE:
            if (kind := self._roles.get(label, 0)) in ENTITY_TYPES:
                self._set_type(self._nodes.obtain(guid), kind)
        elif role == Role.BACKEND_ID:
            node = self._nodes.obtain(guid)
            if node.type == Role.LAYER:
                self._set_backend(node, label)
            else:
                node.backend = label
                if node.type == Role.WORKLOAD:
                    self._set_backend(self._nodes.typed(node.layer, Role.LAYER), label)
        elif role in DEFINITION_TAGS:
            node = self._nodes.obtain(guid)
            if not node.is_span:
                self._tell(Fact.TAG, guid, label, role)
                if role == Role.NAME:
                    node.flags |= Flag.NAMED
                    self._nodes.move(node, Pool.PINNED)
        elif role in SPAN_TAGS and (span := self._nodes.span(guid)):
            if role == Role.TASK:
                span.task = label
            else:
                span.flags |= Flag.FAILED if role == Role.FAILED else Flag.DEVICE

    def _set_type(self, node: Node, kind: int) -> None:
        if node.type:
            return
        node.type = kind
        if kind in (Role.NETWORK, Role.LAYER):
            self._nodes.move(node, Pool.PINNED)
            self._tell(Fact.ENTITY, node.guid, kind)
            if kind == Role.LAYER and node.backend != NONE:
                self._tell(Fact.TAG, node.guid, node.backend, Role.BACKEND_ID)
        elif node.is_span:
            node.flags = Flag.LOADING if kind == Role.NETWORK_LOAD else 0
            node.inference = node.guid if kind == Role.INFERENCE else NONE
            self._nodes.move(node, Pool.OPEN)

    def _set_backend(self, layer: Node | None, label: int) -> None:
        if layer and label not in (NONE, layer.backend):
            layer.backend = label
            self._tell(Fact.TAG, layer.guid, label, Role.BACKEND_ID)

    def _retain(self, link: int, head: int, node: Node, role: int) -> None:
        """Mid-2020 gives these links no attribute, so there the types at both ends decide."""
        if node.type == Role.WORKLOAD_EXECUTION:
            if role not in (Role.CHILD, Role.EXECUTION_OF):
                is_workload = self._nodes.typed(head, Role.WORKLOAD) or node.parent != NONE
                role = Role.EXECUTION_OF if is_workload and not self._nodes.span(head) else Role.CHILD
            if role == Role.CHILD:
                self._nest(node, head)
            else:
                self._run(node, self._nodes.obtain(head))
        elif node.is_span:
            if role == Role.CHILD:
                self._nest(node, head)
            else:
                node.network = head
        elif node.type == Role.WORKLOAD:
            self._claim(node, head)
        elif node.type == Role.LAYER:
            network = self._nodes.typed(head, Role.NETWORK)
            if network and not network.flags & Flag.STARTED and not node.described:
                node.described = link
            self._tell(Fact.LINK, head, node.guid, role)

    def _nest(self, span: Node, head: int) -> None:
        if span.parent != NONE or head == span.guid:
            return
        span.parent = head
        if parent := self._nodes.span(head):
            self._nodes.move(parent, Pool.OPEN)
        if span.type != Role.WORKLOAD_EXECUTION:
            return
        if parent:
            span.inference, span.network = parent.inference, parent.network
            span.flags |= parent.flags & (Flag.LOADING | Flag.PRESUMED)
        else:
            span.inference = head
            span.flags |= Flag.PRESUMED

    def _run(self, span: Node, workload: Node) -> None:
        self._set_type(workload, Role.WORKLOAD)
        span.layer = workload.guid
        if workload.type != Role.WORKLOAD:
            return
        if workload.layer != NONE:
            span.layer = workload.layer
        elif workload.flags & Flag.NAMED:
            span.flags |= Flag.NAMED
            if not workload.flags & Flag.RAN:
                self._tell(Fact.ENTITY, workload.guid, Role.WORKLOAD)
        if workload.pool != Pool.PINNED:
            self._nodes.move(workload, Pool.PINNED if workload.flags & Flag.RAN else Pool.SPENT)
        workload.flags |= Flag.RAN

    def _claim(self, workload: Node, head: int) -> None:
        """On activation, every layer of Arm NN claims every workload of its network, in order.

        So the first owner stands. In a network that was not seen loading, a layer gets only one of the
        workloads that are older than its description: the first that is free, which is its own.
        """
        if workload.layer != NONE:
            return
        if layer := self._nodes.typed(head, Role.LAYER):
            claim = Flag.CLAIMED_OLD if workload.guid < layer.described else Flag.CLAIMED
            if not layer.flags & claim:
                self._nodes.move(workload, Pool.PINNED)
            elif claim == Flag.CLAIMED_OLD:
                return
            layer.flags |= claim
        workload.layer = head
        self._set_backend(layer, workload.backend)
        if workload.flags & Flag.RAN:
            self._tell(Fact.ADOPTION, workload.guid, head)

    def _mark(self, guid: int, event: int, role: int) -> None:
        if self._event and self._event.guid == event:
            time, thread = self._event.time, self._event.thread
            self._event = None
        elif held := self._nodes.typed(event, EVENT_TYPE):
            time, thread = held.start, held.thread
            self._nodes.remove(held)
        else:
            self._lost.events += 1
            return
        node = self._nodes.get(guid)
        if not node or not node.type or time > _MAX_TIME:
            self._lost.events += 1
        elif role not in (Role.START_OF_LIFE, Role.END_OF_LIFE):
            return
        elif node.type == Role.NETWORK:
            node.flags |= Flag.STARTED if role == Role.START_OF_LIFE else 0
            self._tell(Fact.MARK, guid, time, role)
        elif node.is_span:
            if role == Role.END_OF_LIFE:
                node.end = time
                node.flags |= Flag.ENDED
            elif not node.flags & Flag.STARTED:
                self._start(node, time, thread)
            if node.flags & Flag.STARTED and node.flags & Flag.ENDED:
                self._finish(node)

    def _start(self, span: Node, time: int, thread: int) -> None:
        span.start, span.thread = time, thread
        span.flags |= Flag.STARTED
        parent = self._nodes.span(span.parent)
        if not parent:
            return
        # A device works beside the host, so its time is not taken from a layer's time on the host.
        leaves_host = span.flags & Flag.DEVICE and not parent.flags & Flag.DEVICE
        if leaves_host and parent.type == Role.WORKLOAD_EXECUTION:
            return
        span.flags |= Flag.COUNTED
        parent.child_started(time)

    def _finish(self, span: Node) -> None:
        if span.end < span.start:
            self._abandon(span)
            return
        if span.type == Role.INFERENCE:
            kind = SpanKind.INFERENCE
        elif span.flags & Flag.NAMED:
            kind = SpanKind.NAMED
        else:
            kind = SpanKind.LOAD if span.flags & Flag.LOADING else SpanKind.EXECUTION
        # A parent that is not open is taken for an inference. Above a named span it may be anything.
        inference = NONE if kind == SpanKind.NAMED and span.flags & Flag.PRESUMED else span.inference
        row = SpanRow(
            kind=kind,
            failed=bool(span.flags & Flag.FAILED),
            device_time=bool(span.flags & Flag.DEVICE),
            id=span.guid,
            network=span.network,
            layer=span.layer,
            inference=inference,
            parent=span.parent,
            thread=span.thread,
            task=span.task,
            start_ns=span.start,
            duration_ns=span.end - span.start,
            children_ns=span.children_time(),
        )
        rows = self._inference_rows if kind == SpanKind.INFERENCE else self._other_rows
        rows.append(row)
        if parent := self._release(span):
            parent.add_child(span.start, span.end, self._max_intervals)

    def _abandon(self, node: Node) -> None:
        self._lost.add(node)
        self._release(node)

    def _release(self, node: Node) -> Node | None:
        """Forget a node. Gives the parent that was counting it as a running child."""
        self._nodes.remove(node)
        parent = self._nodes.span(node.parent) if node.flags & Flag.COUNTED else None
        if parent and parent.running:
            parent.running -= 1
        return parent
