"""How a long step tells its caller how far it has come."""

from collections.abc import Collection, Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Track(Protocol):
    def __call__(self, items: Collection[Item], label: str) -> Iterable[Item]:
        """The same items. Each is done when the next is asked for."""
