"""Warnings, each given once. They are logged, because `warnings.warn` can be made to raise."""

import contextlib
from collections.abc import Iterator


class Warnings:
    """Logs each kind of trouble once. A kind is known by its template."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, template: str, *arguments: object) -> None:
        if template in self._given:
            return
        self._given.add(template)
        with contextlib.suppress(Exception):
            import logging

            logging.getLogger("layerscope").warning("layerscope: " + template, *arguments)

    @contextlib.contextmanager
    def instead_of_faults(self, consequence: str) -> Iterator[None]:
        """For our own work on the application's thread. A fault in that must not become the application's."""
        try:
            yield
        except Exception as error:
            self.once(f"{consequence}: %r", error)
