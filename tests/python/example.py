"""What an example call consists of. Nothing here needs PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Example:
    name: str
    operation: str  # as errors name it
    make: Callable  # (size, dtype) -> fresh random arrays, by argument name; size 0 is empty
    call: Callable
    expect: Callable
    in_place: tuple[str, ...] = ()
    synchronises: bool = False
    attends: bool = False  # so it has a workspace, and on a GPU takes no fp32
    always_allocates: bool = False

    @property
    def is_drop_in(self):
        return self.name.startswith("compat")

    @property
    def takes_out(self):
        return not (self.in_place or self.is_drop_in or self.always_allocates)

    def arrays(self, size=3, dtype=None):
        return self.make(size, dtype or (np.float16 if self.attends else np.float32))

    def run(self, arguments):
        """The results, be they returned or written in place."""
        returned = self.call(**arguments)
        if self.in_place:
            return tuple(arguments[name] for name in self.in_place)
        return as_tuple(returned)

    def expected(self, arrays):
        return as_tuple(self.expect(**arrays))


class Inexact(np.ndarray):
    """An expected result that rounding may move a little."""


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def integers(shape, dtype, low=-8, high=9):
    return np.random.randint(low, high, shape).astype(dtype)
