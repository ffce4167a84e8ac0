"""Why a peer may not record, and what any other error on its connection means for it."""

from layerscope_protocol.errors import RemoteProtocolError
from layerscope_protocol.link import Refusal


class RefusedError(Exception):
    """The peer may not record, or not any more. `refusal` tells a linked one what to do about it."""

    def __init__(self, refusal: int, reason: str) -> None:
        super().__init__(reason)
        self.refusal = refusal


def first_error(error: BaseException) -> BaseException:
    """The error itself, or the first one inside the groups that nurseries have wrapped it in."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def as_refusal(error: BaseException) -> RefusedError:
    """A bad stream cannot go on. After trouble of the collector's own, the same stream may be tried again."""
    cause = first_error(error)
    if isinstance(cause, RefusedError):
        return cause
    if isinstance(cause, RemoteProtocolError):
        return RefusedError(Refusal.NEW_STREAM, str(cause))
    if isinstance(cause, OSError):
        return RefusedError(Refusal.LATER, f"cannot write to the store: {cause.strerror or cause}")
    return RefusedError(Refusal.LATER, f"the collector failed: {cause!r}")


def metric_for(error: BaseException) -> str:
    """The cause that `errors_total` counts it under."""
    cause = first_error(error)
    if isinstance(cause, OSError):
        return "store_error"
    return "refusal" if isinstance(cause, RefusedError) else "fault"
