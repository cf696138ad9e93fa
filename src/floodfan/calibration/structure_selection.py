"""The choice between the structures of Xin'anjiang, and of snow, by cross-validation within the fitted record."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from floodfan.calibration.flood_likelihood import PEAK_DEVIATION, FloodLikelihood
from floodfan.calibration.objectives import UNSCORED
from floodfan.calibration.posterior_mode import find_posterior_mode
from floodfan.inference.protocols import Prior
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress
from floodfan.utils.threads import partition_range, run_in_threads

SCORE_COLUMNS = "snow", "log_score", "peak_pass_rate"
_FOLD_COUNT = 4
_MIN_GAIN = 1.0  # in the log score, for each step to a more complex candidate


class Candidate(NamedTuple):
    structure: str
    has_snow: bool


def build_empty_scores() -> pd.DataFrame:
    """Return the scores of a fit that had no choice to make."""
    return pd.DataFrame(columns=SCORE_COLUMNS, index=pd.Index([], dtype=str, name="structure"), dtype=float)


def select_candidate(
    candidates: Sequence[Candidate],
    build_problem: Callable[[Candidate], tuple[FloodLikelihood, Prior]],
    progress: Progress,
) -> tuple[Candidate, pd.DataFrame]:
    """Return the best of `candidates`, which are ordered from the simplest, and a row of scores for each.

    A score is the log likelihood of each fold at the posterior mode of the others, summed, less the best candidate's.
    """
    problems = [build_problem(candidate) for candidate in candidates]
    folds = assign_contiguous_folds(problems[0][0].groups)
    # The scores are comparable only with one effective count.
    autocorrelation_steps = find_posterior_mode(*problems[-1]).likelihood.autocorrelation_steps
    results = np.empty((len(candidates), _FOLD_COUNT, 2))

    def score_folds(indices: range) -> None:
        for count, index in enumerate(indices):
            candidate_index, fold = np.unravel_index(index, results.shape[:2], order="F")
            if indices.start == 0:  # the caller's thread
                progress(Message("calibration.choosing_structure"), count / len(indices))
            likelihood, prior = problems[candidate_index]
            values = find_posterior_mode(likelihood.select_steps(folds != fold), prior).values[None]
            unseen = replace(likelihood.select_steps(folds == fold), autocorrelation_steps=autocorrelation_steps)
            peak_errors = unseen.compute_peak_errors(values)
            results[candidate_index, fold] = unseen(values)[0], (abs(peak_errors) <= PEAK_DEVIATION).sum()

    run_in_threads(score_folds, partition_range(len(candidates) * _FOLD_COUNT))
    log_scores, pass_counts = results.sum(1).T
    flood_count = problems[0][0].flood_count
    scores = pd.DataFrame(
        {
            "snow": [candidate.has_snow for candidate in candidates],
            "log_score": log_scores - log_scores.max(),
            "peak_pass_rate": pass_counts / (flood_count or np.nan),
        },
        pd.Index([candidate.structure for candidate in candidates], name="structure"),
    )
    return candidates[int(np.argmax(log_scores - _MIN_GAIN * np.arange(len(candidates))))], scores


def assign_contiguous_folds(groups: np.ndarray) -> np.ndarray:
    """Return each step's fold. Folds are consecutive periods of whole floods, with similar counts of scored steps.

    Interleaved folds would share each year's rating and rain gauges, and so favour the more flexible model.
    """
    is_scored = groups != UNSCORED
    folds = (is_scored.cumsum() - 1).clip(0) * _FOLD_COUNT // is_scored.sum()
    return np.where(groups > 0, pd.Series(folds).groupby(groups).transform("first"), folds)
