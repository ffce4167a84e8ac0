"""What differs in how the two sides were run: the runtime, its threads, and the machine."""

from collections.abc import Iterator, Sequence

from layerscope_server.diff.model import Difference
from layerscope_server.diff.sample import Run
from layerscope_server.text import a_few

_TITLES = {
    "runtime": "runtime",
    "runtime_version": "runtime's version",
    "threads": "threads",
    "interop_threads": "threads between operators",
    "cpu": "CPU",
    "cpu_id": "kind or size of machine",
    "cores": "usable cores",
    "device": "device",
}
_IMPLIED_BY = {"runtime_version": "runtime", "interop_threads": "runtime", "cpu_id": "cpu"}


def differences(base: Sequence[Run], new: Sequence[Run], chosen: Sequence[set[int]]) -> list[Difference]:
    """`chosen` has the selected networks of each run. What one side does not tell is not taken to differ."""
    sides = [
        [each for run, ids in zip(runs, own, strict=True) for id_, each in run.settings.items() if id_ in ids]
        for runs, own in ((base, chosen[: len(base)]), (new, chosen[len(base) :]))
    ]
    found = []
    for key in _TITLES:
        before, after = (sorted({getattr(each, key) for each in side} - {None}) for side in sides)
        if before and after and before != after:
            found.append(Difference(key=key, base=before, new=after))
    return found


def in_words(found: Sequence[Difference]) -> Iterator[str]:
    keys = {each.key for each in found}
    phrases = [
        f"{_TITLES[each.key]} from {_listed(each.base)} to {_listed(each.new)}"
        for each in found
        if _IMPLIED_BY.get(each.key) not in keys
    ]
    if phrases:
        yield f"The sides were not run alike: {'; '.join(phrases)}."


def _listed(values: Sequence[str | float]) -> str:
    return a_few([each if isinstance(each, str) else f"{each:g}" for each in values])
