"""What is learnt of a model by watching some of its calls: connections, costs and weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from layerscope._network import Network
from layerscope.torch._connections import Connections
from layerscope.torch._costs import Chooser, Counting
from layerscope.torch._tree import ModuleLayer
from layerscope.torch._watcher import Observer, Watcher, can_watch
from layerscope.torch._weights import weights_of
from layerscope_protocol.attributes import Key

_FEWEST_CONNECTED = 3  # modules, with the model itself
_NOTHING = contextlib.nullcontext()
_Members = Mapping[int, ModuleLayer]


class Learning:
    """Of one network."""

    def __init__(self, network: Network, *, connections: bool, costs: bool) -> None:
        self.watcher = Watcher()
        self._network, self.is_weighed = network, not costs
        self._connections = Connections(network) if connections and can_watch() else None
        self._chooser = Chooser() if costs and can_watch() else None

    def around(self, member: ModuleLayer, members: _Members, work: dict[str, Any] | None) -> Any:
        """The context for a call of `member` from outside. It gives what the inference's attributes are to gain."""
        follows = self._connections and not member.seen and len(members) >= _FEWEST_CONNECTED
        counts = (
            self._chooser and work is not None and not member.is_compiled and self._chooser.wants(work, len(members))
        )
        if not (follows or counts):
            return _NOTHING
        return self._watching(self._connections if follows else None, work if counts else None, member.seen)

    @contextlib.contextmanager
    def _watching(self, follower: Connections | None, work: dict[str, Any] | None, is_later: bool) -> Iterator[Any]:
        """`work` has been completed by the time that the block ends."""
        counting, given, gained = Counting(self.watcher), dict(work or {}), dict[str, int]()
        observers: list[Observer] = [*filter(None, [follower]), *[counting] * (work is not None)]
        with self.watcher.watching(observers) as is_watched:
            yield gained
            is_whole, own_ns = self.watcher.has_seen_all, self.watcher.own_ns
        if is_watched and self._chooser and work is not None:
            self._chooser.took(given)
            gained |= {Key.COUNTING.value: own_ns} if is_later else {}
            for member, cost in counting.costs(work) if is_whole else ():
                self._network._add_cost(member.layer, cost)

    def weigh(self, model: Any, members: _Members) -> None:
        """Once, and after a call, when lazy modules have their weights."""
        self.is_weighed = True
        for member, cost in weights_of(model, members).items():
            self._network._add_cost(member.layer, cost)
