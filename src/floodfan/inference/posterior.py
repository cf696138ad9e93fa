"""Draws from a posterior, with their convergence diagnostics and summaries."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from floodfan.inference.diagnostics import MAX_RHAT, MIN_ESS
from floodfan.inference.protocols import DEFAULT_METHOD, NORMAL_IQR, LogDensity, NanExample, Prior, TargetDensity
from floodfan.utils.errors import InputError, require_extra
from floodfan.utils.messages import Message
from floodfan.utils.quantiles import compute_interval_percents, format_quantile_column

_SUGGESTED_BUDGET_FACTOR = 4
_MODE_BIN_COUNT = 512
_MODE_RANGE_IQRS = 10  # the histogram ends at most this many interquartile ranges beyond a quartile
_MIN_RELATIVE_IQR = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The result of a sampler. Draws are in the parameters' own units, in the order of `names`."""

    prior: Prior
    log_likelihood: LogDensity
    method: str
    has_adaptive_length: bool  # the chains ran until converged, and not for a fixed number of draws
    burn_in_draws: np.ndarray  # (chain, draw, parameter), discarded; empty with an adaptive length
    draws: np.ndarray  # (chain, draw, parameter)
    rhat: np.ndarray  # (parameter,)
    ess: np.ndarray  # (parameter,)
    model_runs: int
    nan_count: int  # of the runs whose likelihood was NaN or +inf; all were rejected
    fixed: Mapping[str, float] = field(default_factory=dict)  # the parameters that were not sampled
    nan_examples: tuple[NanExample, ...] = ()  # the parameter values of the first NaN runs

    @classmethod
    def build_degenerate(cls, prior: Prior, log_likelihood: LogDensity) -> Posterior:
        """Return the posterior of no parameters, which has one empty draw."""
        return cls(
            prior=prior,
            log_likelihood=log_likelihood,
            method=DEFAULT_METHOD,
            has_adaptive_length=True,
            burn_in_draws=np.empty((1, 0, 0)),
            draws=np.empty((1, 1, 0)),
            rhat=np.empty(0),
            ess=np.empty(0),
            model_runs=0,
            nan_count=0,
        )

    def __repr__(self) -> str:
        return f"<{self._describe()}>"

    def _repr_html_(self) -> str:
        table = self.summary().rename(columns=lambda name: str(Message(f"inference.column_{name}")))
        table.index.name = str(Message("inference.column_parameter"))
        return f"<p>{html.escape(str(self._describe()))}</p>{table.to_html(float_format='{:.4g}'.format)}"

    @property
    def names(self) -> tuple[str, ...]:
        return self.prior.names

    @property
    def pooled_draws(self) -> np.ndarray:
        """The draws of all chains, as (draw, parameter)."""
        return self.draws.reshape(math.prod(self.draws.shape[:2]), len(self.names))

    @property
    def converged(self) -> bool:
        """Whether there are several chains, and the R-hat and ESS of every parameter are within their limits."""
        if not self.names:
            return True
        return bool(len(self.draws) > 1 and self.rhat.max() <= MAX_RHAT and self.ess.min() >= MIN_ESS)

    @property
    def nonconvergence_message(self) -> Message:
        """The diagnostics and the remedy, for chains that have not converged."""
        if len(self.draws) == 1:
            return Message("inference.single_chain")
        if self.has_adaptive_length:
            remedy = Message("inference.remedy_model_runs", model_runs=_SUGGESTED_BUDGET_FACTOR * self.model_runs)
        else:
            remedy = Message("inference.remedy_draws")
        if self.method != DEFAULT_METHOD:
            remedy = Message("inference.remedy_or_default_method", remedy=remedy)
        return Message(
            "inference.convergence_limits_missed",
            rhat=float(self.rhat.max()),
            max_rhat=MAX_RHAT,
            ess=float(self.ess.min()),
            min_ess=MIN_ESS,
            remedy=remedy,
        )

    def log_density(self, rows: np.ndarray) -> np.ndarray:
        """Return the log density, up to a constant, of `rows` of shape (row, parameter); -inf outside the prior."""
        names = list(self.names)
        if isinstance(rows, pd.DataFrame):
            if missing := [name for name in names if name not in rows]:
                raise InputError(Message("inference.rows_column_missing", missing=missing, names=names))
            rows = rows[names]
        rows = np.atleast_2d(np.asarray(rows, float))
        if rows.shape[1:] != (len(names),):
            raise InputError(Message("inference.rows_shape_invalid", shape=str(rows.shape), names=names))
        return TargetDensity(self.prior, self.log_likelihood).evaluate_in_parameter_space(rows).log_density

    def table(self) -> pd.DataFrame:
        """Return a row for each draw, with the columns chain, draw, the sampled parameters and the fixed ones."""
        index = pd.MultiIndex.from_product(map(range, self.draws.shape[:2]), names=["chain", "draw"])
        draws = pd.DataFrame(self.pooled_draws, index, list(self.names))
        return draws.assign(**self.fixed).reset_index(allow_duplicates=True)

    def summary(self, percent: float = 90) -> pd.DataFrame:
        """Return a row of statistics for each sampled parameter, with its central credible interval of `percent`."""
        samples = self.pooled_draws
        bounds = compute_interval_percents(percent)
        columns = {
            "mean": samples.mean(axis=0),
            "mode": [_estimate_mode(values) for values in samples.T],
            "median": np.median(samples, axis=0),
            "sd": samples.std(axis=0, ddof=min(len(samples) - 1, 1)),
            **{format_quantile_column(bound): np.percentile(samples, bound, axis=0) for bound in bounds},
            "rhat": self.rhat,
            "ess": self.ess,
        }
        return pd.DataFrame(columns, pd.Index(self.names, name="parameter"))

    def to_arviz(self) -> Any:
        """Return an xarray.DataTree in ArviZ's layout, or an InferenceData if ArviZ before 1.0 is installed."""
        with require_extra("arviz", Message("inference.arviz_feature")):
            import xarray

        def build_dataset(draws: np.ndarray) -> Any:
            coordinates = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1])}
            variables = {name: (tuple(coordinates), draws[..., column]) for column, name in enumerate(self.names)}
            return xarray.Dataset(variables, coordinates, {"inference_library": "floodfan", "method": self.method})

        groups = {"posterior": build_dataset(self.draws)}
        if self.burn_in_draws.size:
            groups["warmup_posterior"] = build_dataset(self.burn_in_draws)
        if self.fixed:
            groups["constant_data"] = xarray.Dataset(self.fixed)
        tree = xarray.DataTree.from_dict(groups)
        return import_module("arviz").from_datatree(tree) if find_spec("arviz") and version("arviz") < "1" else tree

    def _describe(self) -> Message:
        if not self.names:
            return Message("inference.posterior_degenerate")
        description = Message(
            "inference.posterior",
            state=Message("inference.converged") if self.converged else Message("inference.not_converged"),
            chain_count=len(self.draws),
            draw_count=self.draws.shape[1],
            rhat=float(self.rhat.max()),
            ess=float(self.ess.min()),
        )
        if self.nan_count:
            return Message("inference.posterior_with_nan", description=description, count=self.nan_count)
        return description


def _estimate_mode(samples: np.ndarray) -> float:
    """Return the maximum of a binned Gaussian kernel density estimate, reflected at both ends to allow for a bound."""
    low, lower_quartile, upper_quartile, high = np.quantile(samples, [0.001, 0.25, 0.75, 0.999])
    iqr = upper_quartile - lower_quartile
    if iqr < _MIN_RELATIVE_IQR * abs(upper_quartile) or iqr == 0:
        return float(lower_quartile)
    low = max(low, lower_quartile - _MODE_RANGE_IQRS * iqr)
    high = min(high, upper_quartile + _MODE_RANGE_IQRS * iqr)
    counts, edges = np.histogram(samples, _MODE_BIN_COUNT, (low, high))
    bandwidth = 0.9 * min(samples.std(), iqr / NORMAL_IQR) * len(samples) ** -0.2  # Silverman's rule of thumb
    offsets = np.arange(-_MODE_BIN_COUNT, _MODE_BIN_COUNT + 1) * (edges[1] - edges[0])
    kernel = np.exp(-0.5 * (offsets / bandwidth) ** 2)
    index = np.convolve(np.pad(counts, _MODE_BIN_COUNT, "symmetric"), kernel, "valid").argmax()
    return float(edges[index : index + 2].mean())
