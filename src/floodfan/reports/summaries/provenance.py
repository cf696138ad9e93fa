"""What a scheme rests on, in sentences, and the cautions that follow from it."""

from collections.abc import Iterator

import numpy as np

from floodfan.calibration.basin_attributes import CLIMATE_NAMES
from floodfan.forecasting.scheme import FittedScheme
from floodfan.utils.messages import Message

_MAX_VOLUME_RATIO = 1.6  # between the simulated and the observed flow of a short record
_MIN_COMPARED_DAYS = 10
_MIN_DRY_ARIDITY = 1.3  # evaporation over rain


def describe_provenance(scheme: FittedScheme) -> list[Message]:
    """Return a sentence each on the structure of `scheme`, its prior, and its observations."""
    return list(_iterate_sentences(scheme))


def find_provenance_cautions(scheme: FittedScheme) -> list[Message]:
    """Return what a user of a scheme with little or no flow must know, the main caution first."""
    if not scheme.forecaster.is_short:
        return []
    provenance = scheme.provenance
    cautions = [
        Message("provenance.short_record", count=provenance.gauged_day_count)
        if provenance.gauged_day_count
        else Message("provenance.ungauged")
    ]
    if provenance.unfamiliar_attributes:
        cautions.append(
            Message("provenance.unfamiliar", attributes=_label_attributes(provenance.unfamiliar_attributes))
        )
    if _is_dry_and_ungauged(scheme):
        cautions.append(Message("provenance.dry_climate"))
    if scheme.record.step_h < 24 and provenance.prior == "regional" and not provenance.gauged_day_count:
        cautions.append(Message("provenance.timing_from_area"))
    if provenance.gauged_day_count >= _MIN_COMPARED_DAYS:
        simulated_m3s = scheme.forecaster.simulated_m3s
        is_paired = ~np.isnan(scheme.record.flow_m3s + simulated_m3s)
        ratio = float(scheme.record.flow_m3s[is_paired].sum() / simulated_m3s[is_paired].sum())
        if not 1 / _MAX_VOLUME_RATIO < ratio < _MAX_VOLUME_RATIO:
            cautions.append(Message("provenance.volume_mismatch", ratio=ratio))
    return cautions


def is_regional_prior_unsupported(scheme: FittedScheme) -> bool:
    """Return whether an untested scheme rests on the regional prior in a climate that it was not learned from."""
    if not scheme.forecaster.is_short or scheme.trial is not None or scheme.provenance.prior != "regional":
        return False
    return _is_dry_and_ungauged(scheme) or bool(set(scheme.provenance.unfamiliar_attributes) & set(CLIMATE_NAMES))


def _is_dry_and_ungauged(scheme: FittedScheme) -> bool:
    is_dry = scheme.record.filled_pet_mm.mean() > _MIN_DRY_ARIDITY * np.nanmean(scheme.record.known_rain_mm)
    return bool(is_dry and not scheme.provenance.gauged_day_count)


def _iterate_sentences(scheme: FittedScheme) -> Iterator[Message]:
    provenance = scheme.provenance
    yield Message(f"provenance.structure_{provenance.structure}")
    if len(set(provenance.structure_scores.index)) > 1:
        yield Message("provenance.cross_validated")
    if not scheme.posterior.names:
        yield Message("provenance.all_given")
        return
    yield Message("provenance.prior_ranges" if provenance.prior == "ranges" else "provenance.prior_regional")
    if provenance.attribute_names:
        yield Message("provenance.attributes", attributes=_label_attributes(provenance.attribute_names))
    if provenance.donor_names:
        yield Message("provenance.donors", names=list(provenance.donor_names))
    if not provenance.gauged_day_count:
        yield Message("provenance.no_flow")
    elif scheme.settings.likelihood == "flood_weighted":
        yield Message("provenance.flood_weighted", count=provenance.gauged_day_count)
    if provenance.flood_mark_count:
        yield Message("provenance.flood_marks", count=provenance.flood_mark_count)


def _label_attributes(names: tuple[str, ...]) -> list[Message]:
    return [Message(f"provenance.attribute_{name}") for name in names]
