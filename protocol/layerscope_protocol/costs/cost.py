"""A layer's cost, and the facts in which it travels."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from layerscope_protocol.attributes import MAX_VALUE, Key

INPUT_KEYS = tuple(key.value for key in (Key.MODULE, Key.PHASE, Key.CONTEXT, Key.SHAPE))
MOST_FACTS = 64
"""Of one network or layer. A collector passes over any more."""
LARGEST = (1 << 63) - 1


class Cost(NamedTuple):
    """Of one run of a layer, without the layers inside it. What is unknown is None."""

    flops: int | None = None
    """Floating-point or integer operations. A multiply-add is 2."""
    bytes: int | None = None
    """Read and written, weights included."""
    activation_bytes: int | None = None
    """Of the new tensors that it makes."""
    live_bytes: int | None = None
    """The most that the tensors which the inference has made held at once, while it ran."""
    parameters: int | None = None
    weight_bytes: int | None = None
    dtype: str | None = None
    """What most of its operations are in, as NumPy or PyTorch would name it: `float32`, `bfloat16`, `int8`."""
    inputs: str | None = None
    """If it holds only for inferences with certain inputs, `inputs_of` their attributes."""

    def encode(self) -> str:
        return encode_facts(self._asdict())

    @classmethod
    def decode(cls, text: str) -> "Cost":
        """A field that makes no sense is unknown."""
        facts = decode_facts([text])
        counts = (facts.get(name) for name in COUNTS)
        texts = (facts.get(name) for name in ("dtype", "inputs"))
        fields: list[Any] = [each if type(each) is int and 0 <= each <= LARGEST else None for each in counts]
        return cls._make([*fields, *(each if isinstance(each, str) else None for each in texts)])

    def differing_from(self, declared: "Cost") -> dict[str, int]:
        """The attributes for a run that costs this, of a layer that was declared to cost that."""
        pairs = zip(VARYING, self[:4], declared[:4], strict=True)
        return {name: own for name, own, usual in pairs if own is not None and own != usual}


VARYING, COUNTS = Cost._fields[:4], Cost._fields[:6]
"""The first are those that may differ between runs. Each is also an attribute that one run can be given."""
UNKNOWN = Cost()


def inputs_of(attributes: Mapping[str, object]) -> str:
    """What is the same for all inferences of a network that do the same work."""
    return "|".join(str(attributes.get(key, ""))[:MAX_VALUE] for key in INPUT_KEYS)


def has_shape(inputs: str) -> bool:
    """Without one, as when a model is given texts, equal `inputs` need not mean equal work."""
    return not inputs.endswith("|")


def sizes_in(inputs: str) -> tuple[tuple[str, ...], list[int]]:
    """Its form, which inputs that differ only in size share, and those sizes."""
    module, _, rest = inputs.partition("|")
    pieces = re.split("([0-9]{1,18})", rest)
    return (module, *pieces[::2]), list(map(int, pieces[1::2]))


def encode_facts(facts: Mapping[str, object]) -> str:
    return json.dumps({key: value for key, value in facts.items() if value is not None}, separators=(",", ":"))


def decode_facts(texts: Iterable[str]) -> dict[str, Any]:
    """The latest value of a key wins. What is no JSON object is passed over, and values may be of any type."""
    facts: dict[str, Any] = {}
    for text in texts:
        try:
            facts |= found if isinstance(found := json.loads(text), dict) else {}
        except (ValueError, RecursionError):
            continue
    return facts
