"""When damage stops a question: rebuilds what can be, leaves out what cannot, and puts the question again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from layerscope_server.errors import AskAgainError, InputError, UnreadableError

if TYPE_CHECKING:
    from layerscope_server.store.snapshot import Snapshot

_Answer = TypeVar("_Answer")


@dataclass(slots=True)
class Tries:
    """What one try at a question tells the next."""

    may_repeat: bool = False
    """No longer once some of the answer has gone out, or an input has been used up."""
    beyond_repair: dict[str, InputError] = field(default_factory=dict)
    """By a recording's id, or its URL in an archive."""
    said: list[set[str]] = field(default_factory=lambda: [set()])

    def is_news(self, line: str) -> bool:
        """False if an earlier try has said it."""
        self.said[-1].add(line)
        return not any(line in earlier for earlier in self.said[:-1])


_current: ContextVar[Tries] = ContextVar("tries")


def tries() -> Tries:
    return _current.get(Tries())


def with_another_try(question: Callable[[], _Answer]) -> _Answer:
    """One more after a rebuild, and one whenever further recordings have been left out."""
    token = _current.set(state := Tries(may_repeat=True))
    try:
        while True:
            left_out = len(state.beyond_repair)
            try:
                return question()
            except AskAgainError:
                if not state.may_repeat or (state.said[1:] and left_out == len(state.beyond_repair)):
                    raise
                state.said.append(set())
    finally:
        _current.reset(token)


@contextlib.contextmanager
def searched_on_failure(snapshots: "Sequence[Snapshot]") -> Iterator[None]:
    """Damaged bytes can fail in any reader, with an error of any kind. So all that has no other cause is suspect."""
    try:
        yield
    except Exception as error:
        has_a_cause = isinstance(error, InputError | ImportError) or (isinstance(error, OSError) and error.errno)
        if has_a_cause and not isinstance(error, UnreadableError):
            raise
        rebuilt, beyond_repair = [], dict[str, InputError]()
        for each in snapshots:
            try:
                rebuilt += [each.id] * each.index.mend()
            except UnreadableError as found:
                beyond_repair[each.url or each.id] = found
        if beyond_repair and (len(beyond_repair) == len(snapshots) or not tries().may_repeat):
            raise next(iter(beyond_repair.values())) from None
        if beyond_repair:
            tries().beyond_repair.update(beyond_repair)
            raise AskAgainError(str(next(iter(beyond_repair.values())))) from None
        if rebuilt:
            raise ask_again() from None
        raise


def ask_again() -> AskAgainError:
    return AskAgainError("an index was damaged, and is now rebuilt: ask again")
