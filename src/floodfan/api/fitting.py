"""The fit of a scheme for a basin, or of the schemes of a river system."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from floodfan.api.arguments import prepare_calibration, validate_basin, validate_seed
from floodfan.api.schemes import Scheme
from floodfan.api.systems import SystemScheme, fit_river_system
from floodfan.calibration.evaluation_cache import open_evaluation_cache
from floodfan.calibration.regional_prior import Donor
from floodfan.domain.basin import Basin
from floodfan.domain.river_system import RiverSystem
from floodfan.forecasting.scheme import FittedScheme
from floodfan.io.settings import SettingsSource, validate_not_system_directory
from floodfan.storage.schemes import read_scheme_basis
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.utils.progress import TextProgress, ignore_progress, render_progress

MAX_DONOR_COUNT = 50

type DonorSource = FittedScheme | str | Path


@overload
def fit(
    basin: Basin,
    *,
    seed: int = ...,
    settings: SettingsSource = ...,
    donors: DonorSource | Sequence[DonorSource] = ...,
    checkpoint: str | Path | None = ...,
    progress: TextProgress = ...,
) -> Scheme: ...
@overload
def fit(
    basin: RiverSystem,
    *,
    seed: int = ...,
    settings: SettingsSource = ...,
    checkpoint: str | Path | None = ...,
    scheduler: str | None = ...,
    progress: TextProgress = ...,
) -> SystemScheme: ...
def fit(
    basin: Basin | RiverSystem,
    *,
    seed: int = 1,
    settings: SettingsSource = None,
    donors: DonorSource | Sequence[DonorSource] = (),
    checkpoint: str | Path | None = None,
    scheduler: str | None = None,
    progress: TextProgress = ignore_progress,
) -> Scheme | SystemScheme:
    """Build a scheme from the whole of `basin`; `basin.until(time)` leaves out what is later.

    `basin` may have any amount of flow, or none. `donors` are schemes of similar, gauged basins, or their directories.
    With a `checkpoint` file, the same call resumes an interrupted one. Delete the file once the scheme is saved.

    For a river system from `read_system`, it builds the scheme of every station, on the Dask cluster at the address
    `scheduler` if one is given. `checkpoint` is then a directory.
    """
    if isinstance(basin, RiverSystem):
        if donors:
            raise InputError(Message("systems.option_not_for_system", option="donors"))
        directory = None if checkpoint is None else Path(checkpoint)
        return fit_river_system(
            basin, seed=seed, settings=settings, checkpoint=directory, scheduler=scheduler, progress=progress
        )
    if scheduler:
        raise InputError(Message("systems.scheduler_without_system"))
    from floodfan.fitting.pipeline import fit_scheme  # its samplers are slow to import

    described_donors = _describe_donors(donors, validate_basin(basin))
    basin, parsed_settings = prepare_calibration(basin, settings, for_fit=True, has_donors=bool(described_donors))
    with open_evaluation_cache(None if checkpoint is None else Path(checkpoint)) as cache:
        scheme = fit_scheme(
            basin, parsed_settings, validate_seed(seed), cache, render_progress(progress), described_donors
        )
    return Scheme(**vars(scheme))


def _describe_donors(donors: DonorSource | Sequence[DonorSource], recipient: Basin) -> list[Donor]:
    from floodfan.calibration.regional_calibration import (
        describe_donor,
        validate_donor,
    )  # its samplers are slow to import

    sources: list[Any] = list(donors) if isinstance(donors, list | tuple) else [donors]
    if len(sources) > MAX_DONOR_COUNT or not all(isinstance(source, FittedScheme | str | Path) for source in sources):
        raise InputError(Message("calibration.donor_invalid", limit=MAX_DONOR_COUNT))
    for source in sources:
        if not isinstance(source, FittedScheme):
            validate_not_system_directory(Path(source))
    bases = [
        source.basis if isinstance(source, FittedScheme) else read_scheme_basis(Path(source)) for source in sources
    ]
    # A donor that is named twice must not count twice.
    unique_bases = {basis.record.flow_m3s.tobytes(): basis for basis in bases}
    for basis in unique_bases.values():
        validate_donor(basis.record, recipient)
    return [describe_donor(basis.record, basis.settings) for basis in unique_bases.values()]
