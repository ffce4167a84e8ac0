"""How much one stream may declare. These bound the memory of a collector's indexer, whatever a peer sends."""

from typing import NamedTuple


class Declared(NamedTuple):
    """Counts of what a stream has declared."""

    labels: int = 0
    label_text: int = 0
    entities: int = 0
    links: int = 0

    def excess(self, share: float = 1) -> str | None:
        """In words, the first that is beyond this share of its limit."""
        counts = zip(self, LIMITS, _WORDS, strict=True)
        return next(
            (f"more than {int(share * most):,} {what}" for count, most, what in counts if count > share * most), None
        )


LIMITS = Declared(labels=250_000, label_text=32_000_000, entities=250_000, links=1_000_000)
_WORDS = "labels", "characters of labels", "networks, layers and span names", "links between layers and workloads"
