"""Random numbers that are a pure function of (key, position).

No generator has a state to carry, so block sizes, worker counts and checkpoints cannot change a run.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Integers, Matrix

_GENERATOR_ROWS = 1024


def key_of(*parts: object) -> int:
    """A 63-bit key that differs for any two lists of numbers and words."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@inner(forceinline=True)
def uniform_at(key: int, position: int) -> float:
    """SplitMix64's output at a position, as a number strictly between 0 and 1."""
    bits = np.uint64(key) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel()
def _fill(keys: Integers, salt: int, start: int, out: Matrix) -> None:
    for run in range(len(keys)):
        key = keys[run] ^ salt
        for position in range(out.shape[1]):
            out[run, position] = uniform_at(key, start + position)


@dataclass(frozen=True)
class Draws:
    """Randomness for steps `start` to `stop` of one or more runs. Rows come run after run.

    Each method takes a name for what is drawn. Different names are independent, and a name always gives the same
    numbers, so runs with the same key meet the same contexts and noise.
    """

    keys: Sequence[int]
    start: int
    stop: int

    def __len__(self) -> int:
        return len(self.keys) * (self.stop - self.start)

    @property
    def steps(self) -> NDArray[np.int64]:
        return np.tile(np.arange(self.start, self.stop), len(self.keys))

    def uniform(self, name: str, columns: int = 1) -> NDArray[np.float64]:
        out = np.empty((len(self.keys), (self.stop - self.start) * columns))
        _fill(np.array(self.keys, dtype=np.int64), key_of(name), self.start * columns, out)
        return out.reshape(len(self), columns)

    def exponential(self, name: str, columns: int = 1) -> NDArray[np.float64]:
        values = self.uniform(name, columns)
        return np.negative(np.log(values, out=values), out=values)

    def normal(self, name: str, columns: int = 1) -> NDArray[np.float64]:
        """By Box and Muller's transform."""
        radius = self.exponential(name, columns)
        radius += radius
        np.sqrt(radius, out=radius)
        radius *= cosine_of_turns(self.uniform(f"{name} angle", columns))
        return radius

    def from_generator(self, name: str, draw: Callable[[np.random.Generator, int], Any]) -> NDArray[np.float64]:
        """Rows from `draw(rng, rows)`. It is called on fixed spans of steps, each with a generator of its own."""
        spans = range(self.start // _GENERATOR_ROWS, math.ceil(self.stop / _GENERATOR_ROWS))
        skip = self.start % _GENERATOR_ROWS
        runs = []
        for key in self.keys:
            parts = [draw(np.random.default_rng(key_of(key, name, span)), _GENERATOR_ROWS) for span in spans]
            runs.append(np.concatenate(parts, dtype=np.float64)[skip : skip + self.stop - self.start])
        return np.concatenate(runs)


def cosine_of_turns(turns: NDArray[np.float64]) -> NDArray[np.float32]:
    """cos(2 pi turns) in single precision: ample for a random draw, and ten times as fast."""
    angles = turns.astype(np.float32)
    angles *= np.float32(2 * np.pi)
    return np.cos(angles, out=angles)


class EvenDraws(Draws):
    """Quasi-random draws for integrating: multiples of the square roots of primes, which fill a cube evenly."""

    _used = 0

    def uniform(self, name: str, columns: int = 1) -> NDArray[np.float64]:
        primes = (n for n in itertools.count(2) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
        roots = np.sqrt(list(itertools.islice(primes, self._used, self._used + columns)))
        object.__setattr__(self, "_used", self._used + columns)
        multiples = np.outer(self.steps + 1.0, roots)
        multiples -= np.floor(multiples)
        return multiples
