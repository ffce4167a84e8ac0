"""The few inferences that run under PyTorch's profiler, to show the operators in each module.

They are recorded as a network of their own, inside the model's inferences. In the model's own table, operators that are
known for only a few inferences would get a share of all, and the modules would keep the rest as self time.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from layerscope._client import Client
from layerscope._log import Warnings
from layerscope._network import Layer, Network
from layerscope._spans.kernel import Span
from layerscope.torch._kineto import InUseError, Session
from layerscope.torch._operator_layers import MARK, OperatorLayers
from layerscope.torch._tree import ModuleLayer, type_name
from layerscope_protocol.labels import READING_OPERATORS, WITH_OPERATORS

_SIZE, _DEFAULT_SIZE, _LARGEST_SIZE = "LAYERSCOPE_OPERATOR_RUNS", 10, 1000
_MOST_CALLS = 20_000
"""Of modules, in one inference. The profiler holds all its events in memory."""
_ATTRIBUTE = "operators"
_WINDOW = (
    "After the first, up to {:,} inferences ran under PyTorch's profiler, which slows them. "
    "Their layers, with operators, are in '{}'."
)
_IN_USE = "The program uses PyTorch's profiler itself, so no operators were recorded from then on."
_FAULT = "Operators could not be recorded: {}."
_NOTHING = contextlib.nullcontext()
_warnings = Warnings()


class Profiled:
    """One inference. Its modules leave marks in the trace, in place of spans."""

    def __init__(self, session: Session) -> None:
        self.session, self.thread = session, session.thread
        self.numbers: dict[ModuleLayer, int] = {}
        self.span: Span | None = None
        self.calls = self.start_ns = 0

    def inside(self, span: Span) -> None:
        self.span = span
        span.set(_ATTRIBUTE, True)

    def mark(self, member: ModuleLayer) -> Any:
        self.calls += 1
        if self.session.is_wanted_back or self.calls > _MOST_CALLS:
            with contextlib.suppress(Exception):
                self.session.stop()
            return _NOTHING
        mark = torch._C._profiler._RecordFunctionFast(f"{MARK}{self.numbers.setdefault(member, len(self.numbers))}")
        self.start_ns = self.start_ns or time.monotonic_ns()
        return mark


class Window:
    """Of one network. `members` are its modules, each after its parent."""

    def __init__(self, client: Client, network: Network, members: Mapping[str, ModuleLayer], *, wanted: bool) -> None:
        self.profiled: Profiled | None = None
        self._client, self._host, self._members = client, network, members
        self._left = _size() if wanted and not client._queue.closed else 0
        self._name = network.name + WITH_OPERATORS
        self._network: Network | None = None
        self._modules: dict[ModuleLayer, Layer] = {}
        self._busy = threading.Lock()
        if self._left:
            network._note(_WINDOW.format(self._left, self._name))

    def around(self, member: ModuleLayer) -> Any:
        """The context for a call of `member` from outside. It gives a `Profiled`, or None."""
        return self._profiling() if self._left and member.seen else _NOTHING

    def run(self, member: ModuleLayer) -> Any:
        """The context for any call of it."""
        profiled = self.profiled
        return profiled.mark(member) if profiled and profiled.thread == threading.get_ident() else member.run()

    def close(self) -> None:
        self._left = 0
        if self._network:
            self._network.unload()

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[Profiled | None]:
        if not self._busy.acquire(blocking=False):
            yield None
            return
        session = None
        try:
            with self._without_faults():
                _ = torch._C._profiler._RecordFunctionFast  # A release without it must fail here, and not in the model.
                session = Session.begin() if self._left else None
            if not session:
                yield None
                return
            self._left -= 1
            self.profiled = profiled = Profiled(session)
            try:
                yield profiled
            except Exception:
                self._finish(profiled)
                raise
            self._finish(profiled)
        finally:
            self.profiled = None
            if session:
                with self._without_faults():
                    session.stop()
            self._busy.release()

    @contextlib.contextmanager
    def _without_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._left = 0
            self._host._note(_IN_USE if isinstance(error, InUseError) else _FAULT.format(error))

    def _finish(self, profiled: Profiled) -> None:
        session, self.profiled = profiled.session, None
        if session.is_forked or not profiled.span:
            return
        with self._without_faults():
            session.stop()
            if session.is_wanted_back:
                raise InUseError
            if profiled.calls > _MOST_CALLS:
                raise ValueError(f"an inference called more than {_MOST_CALLS:,} modules")
            with self._client.span(READING_OPERATORS):
                self._declare()
                modules = [self._modules[member] for member in profiled.numbers]
                self._operators.record(session.events(), modules, profiled.span, profiled.start_ns)

    def _declare(self) -> None:
        if not self._network:
            self._network = self._client.network(self._name)
            self._operators = OperatorLayers(self._network)
        members = list(self._members.values())
        parents = {child: member for member in members for child in member.children}
        for member in members:
            if member not in self._modules:
                module, parent = member.reference and member.reference(), parents.get(member)
                op = None if module is None else type_name(module)
                around = self._modules[parent] if parent else None
                self._modules[member] = self._network.layer(member.layer.name, op=op, parent=around)


def _size() -> int:
    given = os.environ.get(_SIZE, "").strip() or str(_DEFAULT_SIZE)
    if given.isdecimal() and len(given) < 10 and 1 <= int(given) <= _LARGEST_SIZE:
        return int(given)
    _warnings.once("%s must be from 1 to %d, not %r, so %d is used", _SIZE, _LARGEST_SIZE, given, _DEFAULT_SIZE)
    return _DEFAULT_SIZE
