"""Saved model states, from which a forecast resumes without running its history again.

A checkpoint holds a digest of all inputs that its states depend on. A late or corrected observation therefore needs no
bookkeeping: the later digests no longer match, and the forecast resumes from a checkpoint whose digest does. An
assimilated state also depends on the observations of the assimilation window after it, so its digest covers those.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from floodfan.domain.basin import Basin
from floodfan.simulation.profile import BasinProfile

type NamedArrays = dict[str, np.ndarray]

CHECKPOINT_PERIOD_DAYS = 16
MEMORY_DAYS = 180  # the longest span of the past that a forecast reads, once the states are known

_HASH_CHUNK_ROW_COUNT = 1024  # a digest for an earlier row resumes from the hash of the chunks before it
_CHECKPOINT_PERIODS_DAYS = 1, CHECKPOINT_PERIOD_DAYS  # the last two checkpoints of each period are saved
_MIN_KEPT_DAYS = MEMORY_DAYS + 20  # that must precede a checkpoint for it to be used
_KEPT_DAYS = _MIN_KEPT_DAYS + 2 * CHECKPOINT_PERIOD_DAYS + 3


@dataclass(frozen=True, eq=False)
class CheckpointSet:
    """Checkpoints, and the series that precede the last of them. Rows count from the start of the spin-up."""

    first_row: int  # at which `series` start
    series: NamedArrays  # (step, ...)
    rows: np.ndarray  # (checkpoint,)
    digests: np.ndarray  # (checkpoint, byte)
    states: NamedArrays  # (checkpoint, state row, member), at the start of a step


class InputHasher:
    """Digests of all that determines the states in `history`. `annotations` are further (step, ...) inputs."""

    def __init__(self, history: Basin, annotations: Sequence[np.ndarray], profile: BasinProfile) -> None:
        self.history = history
        self.profile = profile
        self.inputs = np.column_stack(
            [
                history.rain_mm,
                history.spread_rain_mm,
                history.pet_mm,
                history.temp_c,
                history.flow_m3s,
                history.subbasin_rain_mm,
                history.filled_upstream_m3s,
                history.inter_segment_mask,
                *annotations,
            ]
        )
        self.inputs[np.isnan(self.inputs)] = -np.inf  # NaN has many bit patterns
        self._hashes = {0: sha256(str(history.times[0]).encode())}  # by the number of rows in each

    def compute_digests(self, rows: Iterable[int]) -> dict[int, bytes]:
        """Return the digest for a checkpoint at each of `rows`, in ascending order of row."""
        digests = {}
        for row in sorted(rows):
            end_row = row + self.profile.window_steps - 1
            hashed_row_count = max(count for count in self._hashes if count <= end_row)
            row_hash = self._hashes[hashed_row_count].copy()
            for first_row in range(hashed_row_count, end_row, _HASH_CHUNK_ROW_COUNT):
                chunk_end_row = min(first_row + _HASH_CHUNK_ROW_COUNT, end_row)
                row_hash.update(self.inputs[first_row:chunk_end_row].tobytes())
                self._hashes[chunk_end_row] = row_hash.copy()
            digests[row] = row_hash.digest()
        return digests

    def find_valid_rows(self, saved: CheckpointSet, issue_row: int) -> list[int]:
        """Return the rows of the checkpoints in `saved` from which a forecast at `issue_row` can resume."""
        digests = self.compute_digests(saved.rows[saved.rows <= issue_row - self.profile.window_steps + 1].tolist())
        min_row = saved.first_row + self.history.count_steps(days=_MIN_KEPT_DAYS) if saved.first_row else 0
        pairs = zip(saved.rows.tolist(), saved.digests, strict=True)
        return [row for row, digest in pairs if digests.get(row) == digest.tobytes() and row >= min_row]


class SimulationLog:
    """The states and series of one run through a history, which resumes from the latest valid checkpoint.

    `history` is that of `hasher` without its first `row_offset` rows, which a forecast at `issue_row` does not need.
    `issue_row` is a row of the whole history, or None to run all of it. So is `cold_start_row`, at which a run
    starts if no checkpoint is valid. All other rows are those of `history`.
    """

    def __init__(
        self,
        hasher: InputHasher,
        checkpoint_sets: Sequence[CheckpointSet],
        issue_row: int | None,
        cold_start_row: int = 0,
    ) -> None:
        self._kept_steps = hasher.history.count_steps(days=_KEPT_DAYS)
        self._series: NamedArrays = {}
        self._resumed_series: NamedArrays = {}
        states: dict[int, NamedArrays] = {}
        self.row_offset = cold_start_row
        for saved in checkpoint_sets if issue_row is not None else ():
            valid_rows = hasher.find_valid_rows(saved, issue_row or 0)
            last_row = max(valid_rows, default=0)
            if last_row > max(states, default=0):
                self.row_offset = max(saved.first_row, last_row - self._kept_steps)
                kept_rows = slice(self.row_offset - saved.first_row, last_row - saved.first_row)
                self._resumed_series = {name: values[kept_rows] for name, values in saved.series.items()}
                states = {
                    row: {name: values[index] for name, values in saved.states.items()}
                    for index, row in enumerate(saved.rows.tolist())
                    if row in valid_rows
                }
        self.history = _drop_rows_before(hasher.history, self.row_offset)
        self._states = {row - self.row_offset: row_states for row, row_states in states.items()}
        self.start_row = max(self._states, default=0)
        digests = hasher.compute_digests([] if issue_row is None else _select_checkpoint_rows(hasher, issue_row))
        self._digests = {row - self.row_offset: digest for row, digest in digests.items()}
        self.rows_to_save = [row for row in self._digests if row > self.start_row]

    def allocate_series(self, name: str, *shape: int) -> np.ndarray:
        """Return a (step, *shape) array, of which the caller must fill the rows from `start_row` on."""
        values = self._series[name] = np.zeros((len(self.history), *shape))
        if self.start_row:
            values[: self.start_row] = self._resumed_series[name]
        return values

    def save_state(self, name: str, row: int, state: np.ndarray) -> None:
        """Record the state `name` at the start of `row`, which is one of `rows_to_save`."""
        self._states.setdefault(row, {})[name] = state

    def find_state(self, name: str, row: int) -> tuple[int, np.ndarray | None]:
        """Return the last row up to `row` at which the state `name` is known, and that state; None is a cold start."""
        known_row = max((key for key, states in self._states.items() if key <= row and name in states), default=None)
        if known_row is None and self.row_offset and self.start_row:
            raise ValueError(f"the resumed run has no state {name!r} at or before row={row}")
        return (0, None) if known_row is None else (known_row, self._states[known_row][name])

    def build_checkpoints(self) -> CheckpointSet:
        """Return the checkpoints from which a later run on the same basin can resume."""
        rows = [row for row in self._digests if row in self._states]
        end_row = max(rows, default=0)
        first_row = max(end_row - self._kept_steps, 0)
        names = self._states[rows[0]] if rows else ()
        return CheckpointSet(
            first_row=self.row_offset + first_row,
            series={name: values[first_row:end_row].copy() for name, values in self._series.items()},
            rows=np.array(rows, int) + self.row_offset,
            digests=_stack_digests(self._digests[row] for row in rows),
            states={name: np.array([self._states[row][name] for row in rows]) for name in names},
        )


def rebase_checkpoints(checkpoints: CheckpointSet, whole: InputHasher, window: InputHasher) -> CheckpointSet | None:
    """Return the `checkpoints` of the history `whole` as those of `window`, which lacks its early rows.

    Return None if the two histories differ in any row that the checkpoints still require.
    """
    shift = (window.history.times[0] - whole.history.times[0]) // whole.history.step
    first_row = checkpoints.first_row
    rows = checkpoints.rows.tolist()
    saved_digests = {row: digest.tobytes() for row, digest in zip(rows, checkpoints.digests, strict=True)}
    if first_row <= shift or whole.compute_digests(rows) != saved_digests:
        return None
    old_inputs = whole.inputs[first_row:]
    new_inputs = window.inputs[first_row - shift :]
    if old_inputs.shape != new_inputs.shape or not np.allclose(old_inputs, new_inputs, rtol=1e-6, atol=1e-6):
        return None
    digests = window.compute_digests(row - shift for row in rows)
    return replace(
        checkpoints,
        first_row=first_row - shift,
        rows=checkpoints.rows - shift,
        digests=_stack_digests(digests[row - shift] for row in rows),
    )


def _select_checkpoint_rows(hasher: InputHasher, issue_row: int) -> list[int]:
    """Return the start of the window at `issue_row`, and earlier rows that are stable between cycles.

    Each starts a block. None is in an inter-segment gap or starts a segment.
    """
    history = hasher.history
    window_row = issue_row - hasher.profile.window_steps + 1
    rows = [window_row]
    for period_days in _CHECKPOINT_PERIODS_DAYS:
        period_steps = history.count_steps(days=period_days)
        last_row = window_row // period_steps * period_steps
        rows += [last_row, last_row - period_steps]
    block_rows = np.unique(hasher.profile.find_block_starts(history, np.array(rows))).tolist()
    return [row for row in block_rows if row > 0 and not history.inter_segment_mask[row - 1 : row + 1].any()]


def _drop_rows_before(history: Basin, row: int) -> Basin:
    if row == 0:
        return history
    upstream_m3s = history.upstream_m3s[row:].copy()
    upstream_m3s[0] = history.filled_upstream_m3s[row]  # preserves a release that was last reported before `row`
    return replace(history.select_rows(slice(row, None)), upstream_m3s=upstream_m3s)


def _stack_digests(digests: Iterable[bytes]) -> np.ndarray:
    return np.array([np.frombuffer(digest, np.uint8) for digest in digests])
