"""The flags that select inferences and group layers. They are declared here alone, so they mean the same everywhere."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from layerscope_protocol.costs.tensors import dtype_named
from layerscope_server.cli.options import archive_option, combined
from layerscope_server.cli.service_options import Quantity
from layerscope_server.query.conditions import Condition
from layerscope_server.render.showing import Showing

if TYPE_CHECKING:
    from layerscope_server.query.grouping import Grouping
    from layerscope_server.query.selection import Selection
    from layerscope_server.store.snapshot import Snapshot

_UNITS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "d": 86400 * 10**9}
TIME = Quantity("time", _UNITS | {"": 10**9}, "250ms or 1.5s")
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "p": 10**15}


def _rate(name: str, units: tuple[str, ...], example: str) -> Quantity:
    return Quantity(
        name, {prefix + unit: factor for prefix, factor in _PREFIXES.items() for unit in units}, example, 10**4
    )


_FLOPS = _rate("rate", ("", "flop", "flops", "flop/s", "ops", "op/s"), "2.5T or int8=10T")
_BANDWIDTH = _rate("rate", ("", "b", "b/s"), "50GB")
_FOR_PROGRAMS = ("json", "csv")

SOURCE_HELP = (
    "SOURCE is a recording's id or the start of it, `latest`, a capture or profile file, or an archive's URL with a "
    "slash and an id. Several are written with commas between, as a folder of files, or as terms like "
    "model=v3,host=cam-*."
)


@dataclass(frozen=True, slots=True)
class Flags:
    """What was given, before any source is opened. It imports nothing heavy."""

    network: str | None = None
    warmup: int | None = None
    since: int | None = None
    until: int | None = None
    inferences: tuple[int | None, int | None] = (None, None)
    where: tuple[Condition, ...] = ()
    split: str | None = None
    by: str = "layer"
    percentiles: str | None = None
    layer: tuple[str, ...] = ()
    tree: bool = False
    depth: int | None = None
    top: int | None = None
    all: bool = False
    efficiency: bool = False
    memory: bool = False
    peak_flops: tuple[tuple[str, float], ...] = ()
    peak_bandwidth: float | None = None

    def selection(self, sources: "Sequence[Snapshot]") -> "Selection":
        from layerscope_server.query.selection import Selection

        if keys := [*(each.key for each in self.where), *filter(None, [self.split])]:
            from layerscope_server.query.choosing import check_keys

            check_keys(sources, keys)
        first, last = self.inferences
        return Selection(
            sources,
            network=self.network,
            since_ns=self.since,
            until_ns=self.until,
            first=first,
            last=last,
            warmup=self.warmup,
            where=self.where,
        )

    def grouping(self, keys: Sequence[str] = ()) -> "Grouping":
        from layerscope_server.query.grouping import Grouping

        folds = not (self.all and (self.tree or self.depth))
        return Grouping(self.by, keys, self.split, self.layer, folds, self.peak_flops, self.peak_bandwidth)

    def showing(self) -> Showing:
        stated = bool(self.peak_flops or self.peak_bandwidth)
        return Showing(self.tree, self.depth, self.top, self.all, self.efficiency or stated, self.memory)

    def arguments(self) -> list[str]:
        """Those that select the same inferences again."""
        first, last = self.inferences
        given = [
            ("network", self.network),
            ("warmup", self.warmup),
            *((name, time and f"{time}ns") for name, time in (("since", self.since), ("until", self.until))),
            ("inferences", first and f"{first}-{last or ''}"),
            *(("where", condition) for condition in self.where),
        ]
        return [text for name, value in given if value for text in (f"--{name}", str(value))]

    def exact(self, sources: "Sequence[Snapshot]", format_: str) -> bool:
        """Whether percentiles are to be. A program that reads them gets no estimate unasked."""
        from layerscope_server.query.percentiles import EXACT_BELOW

        if self.percentiles:
            return self.percentiles == "exact"
        return format_ in _FOR_PROGRAMS or sum(each.spans for each in sources) < EXACT_BELOW


def _numbers(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    found = re.fullmatch(r"([0-9]{1,18})(-([0-9]{0,18}))?", text)
    if not found or not int(found[1]) or int(found[3] or found[1]) < int(found[1]):
        raise click.BadParameter(f"{text!r} is not like 7, 10-20 or 100-, counting from 1.")
    return int(found[1]), None if found[3] == "" else int(found[3] or found[1])


def _peak_flops(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> tuple[object, ...]:
    """A rate with no type is that of float32, which also stands for each type that has none."""
    parts = (text.rpartition("=") for text in texts)
    return tuple(
        (dtype_named(kind.strip()) or "float32", _FLOPS.convert(rate, parameter, context)) for kind, _, rate in parts
    )


_OPTIONS: dict[str, dict[str, Any]] = {
    "network": {"metavar": "NAME_OR_ID", "help": "Only this network."},
    "warmup": {
        "type": click.IntRange(0),
        "metavar": "N",
        "help": "Leave out each network's first N inferences, or requests.",
    },
    "since": {"type": TIME, "help": "Only from this long after a recording's first span or sample."},
    "until": {"type": TIME, "help": "Only up to this long after a recording's first span or sample."},
    "inferences": {"metavar": "N[-M]", "callback": _numbers, "help": "Only these, counting from 1 in each network."},
    "where": {
        "metavar": "KEY=VALUE",
        "multiple": True,
        "callback": lambda _context, _parameter, texts: tuple(map(Condition.parse, texts)),
        "help": "Only inferences with this attribute. Also KEY>NUMBER and KEY<NUMBER. May be repeated.",
    },
    "split": {"metavar": "KEY", "help": "Answer for each value of this attribute, or each range of values."},
    "by": {
        "type": click.Choice(["layer", "op", "backend", "block"]),
        "default": "layer",
        "help": "Add up the layers of each operator, backend, or block such as h.*.mlp.",
    },
    "percentiles": {
        "type": click.Choice(["exact", "approximate"]),
        "help": "approximate is quick, and within 0.5%. By default, exact in JSON and CSV, and under 5 million spans.",
    },
    "layer": {"metavar": "GLOB", "multiple": True, "help": "Only these layers, with what is in them. May be repeated."},
    "tree": {"is_flag": True, "help": "Show the whole folded tree. With --all, twins are not folded."},
    "depth": {"type": click.IntRange(1), "metavar": "N", "help": "Show this many levels of the tree."},
    "top": {"type": click.IntRange(1), "metavar": "N", "help": "Rank the layers by self time, and show the first N."},
    "all": {"is_flag": True, "help": "Rank the layers by self time, and show every one."},
}
SHOWING = ("layer", "tree", "depth", "top", "all")
SELECTING = ("network", "warmup", "since", "until", "inferences", "where", "split")
ALL = tuple(_OPTIONS)
_OPTIONS |= {
    "efficiency": {"is_flag": True, "help": "Show rates and limits, ranked by the time that could be saved."},
    "memory": {"is_flag": True, "help": "Show weights, activations, the cache and the peak."},
    "peak_flops": {
        "metavar": "[DTYPE=]RATE",
        "multiple": True,
        "callback": _peak_flops,
        "help": "The device's operations a second, such as 2.5T or int8=10T. May be repeated.",
    },
    "peak_bandwidth": {"type": _BANDWIDTH, "help": "The device's bytes a second, such as 50GB."},
}
COSTS = tuple(_OPTIONS)[len(ALL) :]


def flags_options(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The command gets them as one argument, `flags`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_flags(*arguments: Any, **given: Any) -> Any:
            flags = Flags(**{name: given.pop(name) for name in names})
            if flags.until is not None and flags.until <= (flags.since or 0):
                raise click.UsageError("--until must be later than --since.")
            if flags.top and flags.all:
                raise click.UsageError("Give --top or --all, and not both.")
            if flags.by != "layer" and (flags.tree or flags.depth):
                raise click.UsageError(f"--by {flags.by} gives a list, so it does not go with --tree or --depth.")
            return command(*arguments, flags=flags, **given)

        return combined(*(click.option(f"--{name.replace('_', '-')}", **_OPTIONS[name]) for name in names))(with_flags)

    return decorate


from_option = archive_option("--from", "The archive that terms select from. By default, they select from the store.")
