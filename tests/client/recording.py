"""Reads a client's stream with the schemas alone, and holds it to the rules of docs/protocol.md."""

import struct
from collections import defaultdict
from dataclasses import dataclass, field

from layerscope_protocol.counter_directory import CounterDirectory
from layerscope_protocol.framing import Framer, PacketType
from layerscope_protocol.labels import unescape_text
from layerscope_protocol.link import LinkLoss
from layerscope_protocol.messages import Entity, Event, EventClass, Label, Link
from layerscope_protocol.packets import PeriodicCapture, Timeline, decode
from layerscope_server.render.packets import as_plain
from tests import captures

SPAN_TYPES = "inference", "workload_execution", "network_load"


@dataclass(eq=False)
class Thing:
    guid: int
    tags: dict = field(default_factory=dict)
    heads: dict = field(default_factory=lambda: defaultdict(list), repr=False)
    """Attribute to the things that link to this one."""
    start: Event | None = None
    end: Event | None = None

    @property
    def type(self):
        return self.tags["type"]

    @property
    def parent(self):
        [parent] = self.heads["child"] or [None]
        return parent

    @property
    def subject(self):
        """A span's network, layer or name."""
        [subject] = self.heads["execution_of"]
        return subject if subject.type == "network" or not subject.parent else subject.parent

    @property
    def name(self):
        return self.subject.name if self.type in SPAN_TYPES else self.tags.get("name")

    @property
    def path(self):
        return f"{self.parent.path}/{self.name}" if self.parent else self.name


class Recording:
    """Anything that is used before it is declared fails here, with a KeyError."""

    def __init__(self, data):
        self.data = data
        self.packets = captures.packets(b"".join(as_plain([data])))
        self.messages = [message for packet in self.of(Timeline) for message in packet.messages]
        self.things = {}
        self.labels = {}
        self.marks = []
        self._events = {}
        for message in self.messages:
            self._take(message)
        started = [thing for thing in self.things.values() if thing.type in SPAN_TYPES]
        self.spans = [span for span in started if span.end]
        self.unfinished = [span for span in started if not span.end]
        self.loss = [LinkLoss(), *self.of(LinkLoss)][-1]

    def of(self, kind):
        return [packet for packet in self.packets if isinstance(packet, kind)]

    def typed(self, kind):
        return [thing for thing in self.things.values() if thing.type == kind]

    @property
    def paths(self):
        return [span.path for span in self.spans]

    def span(self, name):
        [span] = [span for span in self.spans if span.name == name]
        return span

    def samples(self, name):
        [uid] = [uid for uid, _, counter in self.of(CounterDirectory)[-1].by_uid() if counter.name == name]
        return [value for packet in self.of(PeriodicCapture) for each, value in packet.values if each == uid]

    def _take(self, message):
        match message:
            case Label(guid, text):
                self.labels[guid] = unescape_text(text)
            case EventClass(guid, name):
                self.labels[guid] = self.labels[name]
            case Entity(guid):
                assert guid not in self._events
                assert guid not in self.things or self.things[guid].type not in SPAN_TYPES
                self.things.setdefault(guid, Thing(guid))
            case Event(guid=guid):
                assert guid not in self._events
                assert guid not in self.things
                self._events[guid] = message
            case _:
                self._link(self.things[message.head], message, self.labels[message.attribute])

    def _link(self, head, link, attribute):
        if link.kind is Link.LABEL:
            assert not (head.end and head.type in SPAN_TYPES)
            head.tags[attribute] = self.labels[link.tail]
        elif link.kind is Link.EXECUTION:
            mark = attribute.removesuffix("_of_life")
            assert head.end is None
            assert mark == "start" or head.start
            setattr(head, mark, self._events[link.tail])
            self.marks.append((mark, head))
        elif head not in (heads := self.things[link.tail].heads[attribute]):
            heads.append(head)


def tally(data):
    """The finished spans and the last loss packet, of a stream too long for the schemas. It may be cut off."""
    sizes = {1: 12, 2: 20, 3: 40, 4: 24}
    labels, open_spans, finished, loss = {}, set(), 0, LinkLoss()
    for raw in Framer().feed(b"".join(as_plain([data]))).packets:
        if raw.word0 == PacketType.LINK_LOSS:
            loss = decode(raw)
        at = 0
        while raw.word0 == PacketType.TIMELINE and at < len(raw.body):
            kind, guid, length = struct.unpack_from("<IQI", raw.body + bytes(4), at)
            if kind == 0:
                labels[guid] = raw.body[at + 16 : at + 15 + length].decode()
            elif kind == 2:
                labels[guid] = labels[struct.unpack_from("<Q", raw.body, at + 12)[0]]
            elif kind == 3:
                head, tail, attribute = struct.unpack_from("<3Q", raw.body, at + 16)
                if labels[attribute] == "type" and labels[tail] in SPAN_TYPES:
                    open_spans.add(head)
                elif labels[attribute] == "end_of_life" and head in open_spans:
                    open_spans.remove(head)
                    finished += 1
            at += sizes.get(kind) or 16 + (length + 3 & ~3)
    return finished, loss
