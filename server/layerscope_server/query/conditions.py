"""A condition on an attribute, as users write it after `--where`. This imports nothing heavy."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerscope_protocol.attributes import Kind
from layerscope_server.errors import InputError

_FORM = re.compile(r"([^=<>]+?)\s*(>=|<=|!=|==?|>|<)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[float, float], bool]] = {
    ">": operator.gt,
    "<": operator.lt,
    ">=": operator.ge,
    "<=": operator.le,
}
_EXACT_BELOW = 1 << 53  # as floats, larger integers would be equal to their neighbours


def number_in(text: str) -> float:
    """Not a number, unless the text is a finite one."""
    try:
        return number if math.isfinite(number := float(text)) else math.nan
    except ValueError:
        return math.nan


class Value(NamedTuple):
    """Of an attribute."""

    kind: str
    text: str

    @property
    def number(self) -> float:
        """Not a number, unless it was sent as one."""
        return number_in(self.text) if self.kind in (Kind.INTEGER, Kind.FLOAT) else math.nan

    def typed(self) -> str | int | float | bool:
        """As it was given, but that JSON has no infinity."""
        if self.kind == Kind.INTEGER and re.fullmatch(r"-?[0-9]{1,19}", self.text) and abs(int(self.text)) < 1 << 63:
            return int(self.text)
        if self.kind == Kind.FLOAT and not math.isnan(self.number):
            return self.number
        return self.text == "true" if self.kind == Kind.BOOLEAN else self.text


ABSENT = Value(Kind.TEXT, "")


class Condition(NamedTuple):
    """An attribute that is absent is taken to be empty."""

    key: str
    operator: str
    operand: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (found := _FORM.fullmatch(text)):
            raise InputError(
                f"{text!r} is not KEY=VALUE, KEY>NUMBER or KEY<NUMBER; in a shell, put quotes around one with > or <"
            )
        key, sign, operand = found[1].strip(), found[2].replace("==", "="), found[3]
        if sign in _ORDERS and math.isnan(number_in(operand)):
            raise InputError(f"{operand!r} is not a number, which {key}{sign} needs")
        # Spaces around the sign are not part of the value, unless only the value has one.
        return cls(key, sign, operand.strip() if sign in _ORDERS or found.end(1) < found.start(2) else operand)

    def __str__(self) -> str:
        return "".join(self)

    def holds(self, value: Value) -> bool:
        if self.operator in _ORDERS:
            return _ORDERS[self.operator](number_in(value.text), float(self.operand))
        wanted = self.operand.lower() if value.kind == Kind.BOOLEAN else self.operand
        equal = value.text == wanted or (abs(value.number) < _EXACT_BELOW and value.number == number_in(wanted))
        return equal == (self.operator == "=")


def all_hold(conditions: Sequence[Condition], value: Value) -> bool:
    """For conditions on one key. Those with `=` are alternatives, as a value can only be one thing."""
    equalities = [each for each in conditions if each.operator == "="]
    others_hold = all(each.holds(value) for each in conditions if each.operator != "=")
    return others_hold and (not equalities or any(each.holds(value) for each in equalities))


class Piece(NamedTuple):
    """One of the parts that `--split` makes."""

    key: str
    value: str | None
    """As it is shown: a value, a range such as `8..15`, or `(other)`. None is for what lacks the attribute."""
    conditions: tuple[Condition, ...]

    def __str__(self) -> str:
        return f"no {self.key}" if self.value is None else f"{self.key}={self.value}"
