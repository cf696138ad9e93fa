"""The settings of a fit: their schema, prior distributions, and the accepted names of parameters.

A scheme stores all settings, defaults included.
"""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from floodfan.hydrology.basin_model import PARAMETER_NAMES, SAMPLEABLE_NAMES
from floodfan.hydrology.snow import SNOW_NAMES
from floodfan.hydrology.xinanjiang import CAPACITY_NAMES
from floodfan.inference.sampling import DEFAULT_CHAIN_COUNT, DEFAULT_MAX_MODEL_RUNS, DEFAULT_METHOD, SamplerConfig
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.text import normalize_text
from floodfan.utils.time_parsing import parse_time
from floodfan.utils.validation import StrictModel
from floodfan.verification.grades import Tolerances

MAX_FLOOD_COUNT = 500
# The names that other Xin'anjiang programs use.
ALIASES = {
    "KC": "K",
    "IMP": "IM",
    "WUM": "UM",
    "WLM": "LM",
    "WDM": "DM",
    "KSS": "KI",
    "KKSS": "CI",
    "KKG": "CG",
    "LAG": "L",
}
TOTAL_CAPACITY = "WM"  # UM + LM + DM
KNOWN_NAMES = *PARAMETER_NAMES, TOTAL_CAPACITY
_CAPACITY_TOLERANCE_MM = 0.2  # four values, each rounded to 0.1 mm
_CAPACITY_DECIMALS = 9
_MAX_FRACTION_SUM = 1 + 1e-6
_MIN_SUGGESTION_SIMILARITY = 0.7
_BOUNDED_DISTRIBUTION_ARGUMENTS = {"uniform": ["low", "high"], "triangular": ["low", "mode", "high"]}


def normalize_name(name: object) -> str:
    """Return floodfan's symbol for `name`, in any letter case or width. An unknown name is only upper-cased."""
    symbol = normalize_text(name).upper()
    return ALIASES.get(symbol, symbol)


def describe_unknown_name(name: object, known_names: Collection[str] = KNOWN_NAMES) -> Message:
    """Return the remedy for a `name` that is not among `known_names`."""
    aliases = [alias for alias, symbol in ALIASES.items() if symbol in known_names]
    candidates = [*known_names, *aliases]
    matches = difflib.get_close_matches(normalize_name(name), candidates, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    if matches:
        return Message("settings.suggested_name", suggestion=matches[0], names=list(known_names), aliases=aliases)
    return Message("settings.known_names", names=list(known_names), aliases=aliases)


def find_duplicate_name(names: Iterable[object]) -> Message | None:
    """Return an error message if two of `names` denote one parameter."""
    first_spellings: dict[str, str] = {}
    for name in names:
        symbol = normalize_name(name)
        if symbol in first_spellings:
            return Message("settings.duplicate_name", symbol=symbol, first=first_spellings[symbol], second=str(name))
        first_spellings[symbol] = str(name)
    return None


def resolve_total_capacity(values: Mapping[str, Any], origin: Message | str) -> dict[str, Any]:
    """Return `values` without WM, which gives the missing one of UM, LM and DM, or must equal their sum.

    Each value is a number, or an array with an element for each parameter set. `origin` names them in errors.
    """
    resolved = dict(values)
    if TOTAL_CAPACITY not in resolved:
        return resolved
    total_mm = resolved.pop(TOTAL_CAPACITY)
    layers = [name for name in CAPACITY_NAMES if name in resolved]
    if len(layers) < len(CAPACITY_NAMES) - 1:
        raise InputError(Message("settings.capacity_needs_two_layers", origin=origin))
    sum_mm = sum(resolved[name] for name in layers)
    remainder_mm = np.round(total_mm - sum_mm, _CAPACITY_DECIMALS)

    def describe_first(invalid_mask: Any) -> Message:
        index = int(np.argmax(invalid_mask))
        has_several_sets = np.size(invalid_mask) > 1
        return Message(
            "settings.capacity_values",
            origin=Message("settings.numbered_set", origin=origin, number=index + 1) if has_several_sets else origin,
            total_mm=float(np.ravel(total_mm)[index]),
            layers=" + ".join(layers),
            sum_mm=float(np.ravel(sum_mm)[index]),
        )

    fraction_mask = (sum_mm <= _MAX_FRACTION_SUM) & (total_mm > 1)
    if np.any(fraction_mask):
        raise InputError(Message("settings.capacities_are_fractions", values=describe_first(fraction_mask)))
    if len(layers) == len(CAPACITY_NAMES):
        mismatch_mask = abs(remainder_mm) > _CAPACITY_TOLERANCE_MM
        if np.any(mismatch_mask):
            raise InputError(Message("settings.capacity_mismatch", values=describe_first(mismatch_mask)))
        return resolved
    if np.any(remainder_mm < 0):
        raise InputError(Message("settings.capacity_below_layers", values=describe_first(remainder_mm < 0)))
    (missing_layer,) = set(CAPACITY_NAMES) - set(layers)
    return resolved | {missing_layer: remainder_mm}


class Distribution(StrictModel):
    """A scipy.stats distribution as a table, so that a scheme can store it.

    `uniform` and `triangular` take their limits. Any other name, and its arguments, are those of scipy.stats.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    distribution: str

    @model_validator(mode="before")
    @classmethod
    def _convert_frozen(cls, source: Any) -> Any:
        if not hasattr(source, "dist"):
            return source
        if source.dist.name == "uniform":
            low, high = map(float, source.support())
            return {"distribution": "uniform", "low": low, "high": high}
        arguments = dict(zip(_list_argument_names(source.dist), source.args, strict=False)) | source.kwds
        return {"distribution": source.dist.name} | {name: float(value) for name, value in arguments.items()}

    @model_validator(mode="after")
    def _validate_arguments(self) -> Distribution:
        with np.errstate(all="ignore"):
            if not np.isfinite(self.freeze().median()):
                raise InputError(Message("settings.distribution_arguments_invalid", name=self.distribution))
        return self

    def shift(self, offset: float) -> Distribution:
        """Return the distribution of this one's values plus `offset`."""
        arguments = dict(self.__pydantic_extra__)
        for name in _BOUNDED_DISTRIBUTION_ARGUMENTS.get(self.distribution.lower(), ["loc"]):
            arguments[name] = arguments.get(name, 0.0) + offset
        return Distribution.model_validate({"distribution": self.distribution, **arguments})

    def freeze(self) -> Any:
        """Return the frozen scipy.stats distribution."""
        from scipy import stats  # slow to import

        name = self.distribution.lower()
        arguments = self.__pydantic_extra__
        if limit_names := _BOUNDED_DISTRIBUTION_ARGUMENTS.get(name):
            limits = [arguments.get(limit_name, np.nan) for limit_name in limit_names]
            if set(arguments) != set(limit_names) or limits != sorted(limits) or limits[0] == limits[-1]:
                raise InputError(Message("settings.distribution_limits_invalid", name=name, arguments=limit_names))
            low = limits[0]
            width = limits[-1] - low
            if name == "uniform":
                return stats.uniform(low, width)
            return stats.triang((arguments["mode"] - low) / width, low, width)
        family = getattr(stats, name, None)
        if not isinstance(family, stats.rv_continuous):
            raise InputError(Message("settings.distribution_unknown"))
        argument_names = _list_argument_names(family)
        if not set(argument_names) - {"loc", "scale"} <= set(arguments) <= set(argument_names):
            raise InputError(Message("settings.distribution_argument_names", name=name, arguments=argument_names))
        return family(**arguments)


def _list_argument_names(family: Any) -> list[str]:
    return [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]


def _build_name_validator(allowed_names: tuple[str, ...]) -> BeforeValidator:
    def validate_name(name: Any) -> str:
        symbol = normalize_name(name)
        if symbol in allowed_names:
            return symbol
        if symbol in SNOW_NAMES:
            raise InputError(Message("settings.snow_not_sampleable"))
        raise InputError(describe_unknown_name(name, allowed_names))

    return BeforeValidator(validate_name)


def _validate_unique_names(mapping: Any) -> Any:
    if isinstance(mapping, dict) and (message := find_duplicate_name(mapping)):
        raise InputError(message)
    return mapping


# `read_settings` converts WM, so the settings of a fit or a scheme never include it.
SampleableName = Annotated[str, _build_name_validator((*SAMPLEABLE_NAMES, TOTAL_CAPACITY))]
ParameterName = Annotated[str, _build_name_validator(KNOWN_NAMES)]
type ByParameter[Value] = Annotated[dict[SampleableName, Value], BeforeValidator(_validate_unique_names)]
LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(strict=False)]  # accepts 1e7
LikelihoodKind = Literal["flood_weighted", "effective", "floods_gaussian", "floods_integrated"]
Percentage = Annotated[float, Field(ge=0, le=100)]


class Attributes(StrictModel):
    """Optional means over the basin, which sharpen the regional prior."""

    elevation_m: float | None = Field(default=None, ge=-450, le=8000)
    """The mean elevation."""
    slope_percent: float | None = Field(default=None, ge=0, le=200)
    """The mean slope."""
    clay_percent: Percentage | None = None
    """The mean clay content of the soil."""
    sand_percent: Percentage | None = None
    """The mean sand content of the soil."""


class FloodMark(StrictModel):
    """An instantaneous peak without a hydrograph, as a flow or as a level at the outlet."""

    time: Annotated[str, BeforeValidator(lambda time: parse_time(time).isoformat())]
    """The peak lies within two days of this time. The weather must cover that day and the 30 before it."""
    peak_m3s: float | None = Field(None, gt=0)
    """The peak flow."""
    level_m: float | None = None
    """In place of `peak_m3s`, the peak level at the outlet. It needs a rating."""
    error_percent: float = Field(20.0, ge=1, le=100)
    """The standard deviation of the flow. Use about 5 for a gauged peak."""

    @model_validator(mode="after")
    def _validate_one_value(self) -> FloodMark:
        if (self.peak_m3s is None) == (self.level_m is None):
            raise InputError(Message("settings.mark_needs_one_value"))
        return self


class SamplerSettings(StrictModel):
    """The arguments of `floodfan.sample`, and the options of each method."""

    method: Annotated[str, LowerCase] = DEFAULT_METHOD
    """`mixture`, `metropolis`, `mh`, `gibbs`, `arms` or `am`. The last five suit only a few parameters."""
    chains: Count | None = None  # `calibration.procedure` selects the default
    """By default 4 with the `flood_weighted` likelihood, and otherwise 64. The limit is 2,048."""
    draws: Count | None = None
    """The length of each chain, burn-in included. By default the chains run until they converge. The limit is 10
    million over all chains.
    """
    burn_in: Count | None = None
    """The draws to discard from each chain. By default half of `draws`."""
    start: ByParameter[float] | None = None
    """The initial value of each parameter. It requires `draws`."""
    step: ByParameter[float] | None = None
    """For `metropolis` and `gibbs`, the proposal's standard deviations. By default they are tuned in the burn-in."""
    proposal: ByParameter[Distribution] | None = None
    """For `mh`, a distribution for each parameter. By default the prior."""
    initial_variance: ByParameter[float] | None = None
    """For `am`, the diagonal of the initial covariance C₀."""
    adapt_after: Count | None = None
    """For `am`, the step i₀ after which it adapts. By default 100 times the number of parameters."""
    epsilon: ByParameter[float] | None = None
    """For `am`, the ε added to each variance. By default 1e-9 of that variance."""


class Settings(StrictModel):
    """The settings of docs/reference/configuration.md."""

    held_back_share: float = Field(0.3, ge=0.1, le=0.5)
    """The latest fraction of the usable steps, which tests the scheme. With a per-flood likelihood, of the floods."""
    warm_up_days: float | None = Field(None, ge=0, le=3650)
    """The start of the record that only fills the model's stores. By default a quarter of it, up to 365 days."""
    thresholds_m3s: list[Annotated[float, Field(gt=0)]] = Field([], max_length=10)
    """Flows whose probability of exceedance is forecast and scored."""

    structure: Annotated[Literal["auto", "textbook", "extended"], LowerCase] = "auto"
    """The model structure. `"auto"` selects it by cross-validation."""
    attributes: Attributes = Attributes()
    """Properties of the basin that narrow the regional prior. Give them if the record has little flow."""
    flood_marks: list[FloodMark] = Field([], max_length=MAX_FLOOD_COUNT)
    """Surveyed peaks that have no hydrograph."""
    vary: list[SampleableName] | None = Field(None, min_length=1, strict=False)
    """The parameters to sample, by default all that are not fixed. Any other that is not fixed is optimised."""
    snow: bool | None = None
    """Whether to model snow. By default, if the record has temperature and snow clearly improves the fit."""
    fixed: Annotated[dict[ParameterName, float], BeforeValidator(_validate_unique_names)] = Field(default={})
    """Given parameter values. If all are given, nothing is sampled."""
    fixed_from: str | None = None  # `read_settings` merges it into `fixed`
    """A scheme at the same step, or a parameter file, to take values from. `fixed` and `vary` take precedence. Of
    several sets, the one nearest to their median is taken.
    """
    fixed_tuned_until: str | None = None
    """The end of the record that the fixed values were tuned on. Only later floods count as a test. By default, the end
    of the record of the scheme in `fixed_from`, which it cannot precede.
    """
    check_parameter_units: bool = Field(True, exclude=True)  # no result depends on it, so it is not stored
    """Whether to refuse a whole set of given values that fits far better if it is converted from units per step."""
    priors: ByParameter[Distribution] = Field(default={})
    """A distribution for each named parameter, in place of the default prior."""
    likelihood: Annotated[LikelihoodKind, LowerCase] | None = None  # `calibration.procedure` selects the default
    """By default `"flood_weighted"`. It is `"effective"` in `calibrate`, and in a fit of a long record whose settings
    name a parameter, a sampler `method` or the textbook structure.
    """
    sampler: SamplerSettings = SamplerSettings()
    """The sampler and its options."""
    max_model_runs: Count = Field(DEFAULT_MAX_MODEL_RUNS, ge=1)
    """The sampler's budget in each of the two fits. It cannot be combined with `draws`."""

    floods: int | list[list[str]] | None = None
    """The number of floods to find, up to 500, or a list of their starts and ends. By default 5 a year, from 20 to 60.
    """
    band_percent: float = Field(90.0, gt=1, le=99)
    """The probability of the intervals of floods and of parameters."""
    single_forecast: Annotated[Literal["draws", "mean", "median", "mode"], LowerCase] = "draws"
    """What is graded: the median flow of the draws, or one run with the posterior's mean, median or mode."""
    tolerances: Tolerances = Tolerances()
    """The tolerances and grade limits. By default those of GB/T 22482."""

    def select_sampled_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return those of a basin's parameters `names` that are sampled. Raise InputError if none is."""
        sampled_names = tuple(name for name in names if (name in self.vary if self.vary else name not in self.fixed))
        if not sampled_names:
            raise InputError(Message("settings.all_parameters_fixed"))
        return sampled_names

    @property
    def is_per_flood(self) -> bool:
        """Whether the likelihood has a group of errors for each flood."""
        return self.likelihood in ("floods_gaussian", "floods_integrated")

    @property
    def named_parameters(self) -> set[str]:
        """The parameters that any setting refers to."""
        sampler_names = (name for _, option in self.sampler if isinstance(option, dict) for name in option)
        return {*self.fixed, *self.priors, *(self.vary or ()), *sampler_names}

    @property
    def sampling_plan(self) -> SamplerConfig:
        options = {name: value for name, value in self.sampler if value is not None}
        if self.sampler.proposal:
            options["proposal"] = {name: proposal.freeze() for name, proposal in self.sampler.proposal.items()}
        options.setdefault("chains", DEFAULT_CHAIN_COUNT)
        arguments = {name: options.pop(name, None) for name in ("method", "chains", "draws", "burn_in", "start")}
        return SamplerConfig(**arguments, max_model_runs=self.max_model_runs, options=options)

    def was_tuned_on(self, time: pd.Timestamp) -> bool:
        """Return whether the fixed values may have been calibrated on the observations at `time`."""
        return bool(self.fixed and self.fixed_tuned_until) and time <= pd.Timestamp(self.fixed_tuned_until)

    @field_validator("fixed_tuned_until", mode="before")
    @classmethod
    def _normalize_time(cls, time: Any) -> str | None:
        return None if time is None else parse_time(time).tz_localize(None).isoformat()

    @field_validator("floods")
    @classmethod
    def _validate_flood_count(cls, floods: Any) -> Any:
        if floods is not None and not 1 <= (floods if isinstance(floods, int) else len(floods)) <= MAX_FLOOD_COUNT:
            raise InputError(Message("settings.flood_count_out_of_range", limit=MAX_FLOOD_COUNT))
        return floods

    @model_validator(mode="after")
    def _validate_fixed_names(self) -> Settings:
        for name in self.fixed:
            if name in SNOW_NAMES and self.snow is False:
                raise InputError(Message("settings.fixed_snow_disabled", name=name))
            if name in self.priors or name in (self.vary or ()):
                setting = "priors" if name in self.priors else "vary"
                raise InputError(Message("settings.fixed_and_sampled", name=name, setting=setting))
        return self
