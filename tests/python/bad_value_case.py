"""A call with a bad value, and what must come of it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Case:
    operation: str
    call: Callable
    arrays: dict
    # What the GPU leaves in each written argument; None where only staying in bounds is promised.
    skipped: dict
    mentions: tuple = ()

    def arguments(self, arena):
        return {
            name: (arena.in_place if name in self.skipped else arena.input)(name, array)
            for name, array in self.arrays.items()
        }
