"""The grade of a scheme as a whole, and the forecasts that it permits."""

from collections.abc import Iterator
from typing import NamedTuple

from floodfan.forecasting.scheme import FittedScheme, HoldoutEvaluation
from floodfan.reports.formatting import describe_grade
from floodfan.reports.summaries.grading import describe_sample
from floodfan.reports.summaries.scheme import is_holdout_leaked
from floodfan.utils.messages import Message
from floodfan.verification.grades import get_lowest_grade

_PERMITTED_FORECASTS = {
    "A": Message("document.official_forecasts"),
    "B": Message("document.official_forecasts"),
    "C": Message("document.reference_forecasts"),
}


class PermittedUse(NamedTuple):
    conclusion: Message
    reservations: tuple[Message, ...] = ()  # why the grade is provisional


def assess_permitted_use(scheme: FittedScheme) -> PermittedUse:
    """The grade is the lower of the two periods', without updating. It permits nothing while it is provisional."""
    trial = scheme.trial
    if not scheme.posterior.converged:
        return PermittedUse(Message("document.use_not_converged"))
    if trial is None or "test" not in trial.floods.grades.index:
        return PermittedUse(Message("document.use_untested"))
    if scheme.forecaster.is_short:
        return PermittedUse(Message("document.use_short_record"))
    grades = trial.floods.grades
    grade = get_lowest_grade(*grades.grade)
    if grade not in _PERMITTED_FORECASTS:
        return PermittedUse(Message("document.use_ungraded"))
    reservations = tuple(_find_reservations(scheme, trial))
    code = "document.use_provisional" if reservations or grades.provisional["test"] else "document.use_permitted"
    return PermittedUse(Message(code, grade=describe_grade(grade), forecasts=_PERMITTED_FORECASTS[grade]), reservations)


def _find_reservations(scheme: FittedScheme, trial: HoldoutEvaluation) -> Iterator[Message]:
    study = trial.floods
    tolerances = study.settings.tolerances
    if not study.has_sufficient_sample:
        yield describe_sample(study)[0]
    if tolerances.nonstandard_names:
        yield Message("grading.nonstandard_tolerances", names=tolerances.nonstandard_names)
    if study.may_be_tuned:
        yield Message("grading.may_be_tuned")
    if is_holdout_leaked(scheme, trial):
        yield Message("reports.scheme_untested")
    if not study.converged:
        yield Message("document.holdout_not_converged")
    if trial.is_outdated:
        yield Message("reports.scheme_not_rescored")
