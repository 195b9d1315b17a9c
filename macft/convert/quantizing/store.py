"""The rounded matrices of an export. They stay on disk, so that a model of any size can be rounded and tuned."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from macft.adapters.adapter import random_for
from macft.backends.probes import InputMoments
from macft.convert.merging import MergedWeight, row_chunks
from macft.convert.quantizing.grid import Grid
from macft.convert.quantizing.rounding import Hessian, Rows, round_rows
from macft.errors import MacftError
from macft.models.weights.packed_formats import StoredWeight
from macft.models.weights.quantization import WORD_BITS, Quantized, Weight, as_float32, pack_codes
from macft.models.weights.tensor_files import FLOATS

# Rounding holds about a dozen float32 arrays of this many values in each thread.
_VALUES_PER_CHUNK = 1 << 20
_MAX_THREADS = 4
_STATE_BYTES_PER_GROUP = 16  # A scale and a center, each with a float32 start, and a float16 offset and direction.


def scratch_bytes(shape: tuple[int, ...], grid: Grid) -> int:
    """Returns the disk space that a `RoundedMatrix` takes."""
    weights = math.prod(shape)
    return weights * grid.bits // 8 + weights // grid.group_size * _STATE_BYTES_PER_GROUP


@dataclass
class RoundedMatrix:
    """One matrix's codes, which are fixed, and its scales and centers, which tuning moves.

    A move is in units of `rounding_error`: the root mean square of the change that it makes to the weights.
    """

    path: Path
    """The start of its files' names."""
    shape: tuple[int, ...]
    grid: Grid
    rounding_error: float
    """The root mean square over the weights. It is 0 if the grid holds them exactly."""
    has_moved: bool = False
    pending_step: float = 0.0
    """How far it has gone along the stored direction, beyond the stored offsets."""

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.shape[-1] // self.grid.group_size

    @property
    def units(self) -> np.ndarray:
        """(2, 1, ...): how much a move of 1 changes a scale, and a center."""
        code_spread = self.grid.max_code / 4  # About the root mean square of a code's distance from the middle.
        center_unit = 0.0 if self.grid.is_symmetric else 1.0
        units = self.rounding_error * np.array([1 / code_spread, center_unit], np.float32)
        return units.reshape(2, *[1] * len(self.shape))

    def read(self) -> Quantized:
        """Returns the matrix exactly as the export stores it."""
        values = self._load("start")
        if self.has_moved:
            values += self.units * self._offsets()
        scales, biases = self.grid.stored(*values)
        return Quantized(self._load("words"), scales, biases, self.grid.bits)

    def as_stored_weight(self) -> StoredWeight:
        """Returns it as a model's weight, which is read anew each time."""
        scale_bytes = 2 * math.prod(self.scales_shape) * FLOATS[self.grid.dtype].itemsize
        packed_bytes = math.prod(self.shape) * self.grid.bits // 8 + scale_bytes
        return StoredWeight(self.shape, lambda _rows: self.read(), packed_bytes, self.grid.bits)

    def set_direction(self, direction: np.ndarray) -> None:
        """Stores the direction of the next move, (2, ..., groups), for when `pending_step` is set."""
        offsets = self._offsets() if self.has_moved else np.zeros_like(direction)
        self.save("moves", np.array([offsets, direction], np.float16))
        self.has_moved = True
        self.pending_step = 0.0

    def save(self, part: str, values: np.ndarray) -> None:
        # Written over in place, a file that changes at each step need not reach the disk each time.
        path = self._part_path(part)
        with path.open("r+b" if path.exists() else "wb") as file:
            np.save(file, values, allow_pickle=False)

    def _offsets(self) -> np.ndarray:
        offsets, direction = self._load("moves").astype(np.float32)
        return offsets + np.float32(self.pending_step) * direction

    def _load(self, part: str) -> np.ndarray:
        return np.load(self._part_path(part), allow_pickle=False)

    def _part_path(self, part: str) -> Path:
        return self.path.with_suffix(f".{part}.npy")


class RoundedMatrices(Mapping[str, Quantized]):
    """Gives each rounded matrix by its weight's name, and reads it from `folder` each time."""

    def __init__(self, folder: Path, grids: Mapping[str, Grid]) -> None:
        self.grids = grids
        self.matrices: dict[str, RoundedMatrix] = {}
        self._paths = {name: folder / str(number) for number, name in enumerate(grids)}

    def __getitem__(self, name: str) -> Quantized:
        return self.matrices[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.matrices

    def __iter__(self) -> Iterator[str]:
        return iter(self.matrices)

    def __len__(self) -> int:
        return len(self.matrices)

    def add(self, name: str, merged: MergedWeight, original: Weight | None, moments: InputMoments) -> None:
        """Rounds a matrix, a few rows or experts at a time, and stores it. `original` is as in `Rows`."""
        grid = self.grids[name]
        shape = merged.base.shape
        matrix = RoundedMatrix(self._paths[name], shape, grid, rounding_error=0.0)
        words = np.empty((*shape[:-1], shape[-1] * grid.bits // WORD_BITS), np.uint32)
        start = np.empty((2, *matrix.scales_shape), np.float32)
        shared_hessian = Hessian(moments, grid) if len(shape) == 2 else None

        def round_chunk(chunk: tuple[slice, ...]) -> float:
            # A linear layer's rows are taken as those of a single expert.
            index = (None, *chunk) if shared_hessian else chunk
            tuned = merged.values(*chunk)
            rows = Rows(
                tuned=tuned.reshape(-1, *tuned.shape[-2:]),
                untuned=merged.base[index],
                original=None if original is None else as_float32(original[index]),
            )
            hessian = shared_hessian or Hessian(InputMoments(*(values[chunk[0]] for values in moments)), grid)
            first_row = np.ravel_multi_index([part.start for part in chunk], shape[:-1])
            rounded = round_rows(rows, grid, hessian, random_for(int(first_row), name))
            words[index] = pack_codes(rounded.codes, grid.bits)
            start[0][index] = rounded.scales
            start[1][index] = rounded.centers
            return rounded.squared_error

        try:
            with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
                squared_error = sum(pool.map(round_chunk, _chunks(shape)))
        except OverflowError:
            raise MacftError(f"{name} does not fit in {grid.dtype}, which its scales are stored in.") from None
        matrix.rounding_error = math.sqrt(squared_error / math.prod(shape))
        matrix.save("words", words)
        matrix.save("start", start)
        self.matrices[name] = matrix


def _chunks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Splits a matrix by its rows, and a stack by its experts. A large expert is split by its rows too."""
    return product(*(row_chunks(shape[axis:], _VALUES_PER_CHUNK) for axis in range(len(shape) - 1)))
