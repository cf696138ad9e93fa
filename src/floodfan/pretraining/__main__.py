"""The command that trains the shipped networks and the regional prior. See docs/methods/pretraining.md."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from floodfan.calibration.regional_prior import REGIONAL_MODEL_PATH, save_regional_model
from floodfan.fitting.pretrained import PRETRAINED_PATH, save_networks
from floodfan.pretraining.pipeline import Recipe, pretrain_networks
from floodfan.pretraining.pool import read_pool
from floodfan.pretraining.regional_model import learn_regional_model
from floodfan.pretraining.synthetic import build_synthetic_pool


class Part(StrEnum):
    NETWORKS = "networks"
    PRIOR = "prior"


def run_pretraining(
    pool_directory: Annotated[Path, typer.Argument(help="Holds basins.csv and series.parquet.", exists=True)],
    part: Annotated[Part, typer.Option(help="What to train.")] = Part.NETWORKS,
    cache: Annotated[Path, typer.Option(help="Keeps each basin's calibration for the networks.")] = Path(
        "calibrations"
    ),
    out: Annotated[Path | None, typer.Option(help="The file to write. By default, the package's own.")] = None,
    without_region: Annotated[list[str] | None, typer.Option(help="A region to hold out, such as 02.")] = None,
    seed: int = 1,
) -> None:
    """Train one part of the package on a pool of daily basins. The networks also see synthetic sub-daily ones."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("floodfan").setLevel(logging.INFO)
    pool = read_pool(pool_directory)
    held_out_regions = set(without_region or ())
    if unknown_regions := held_out_regions - {basin.region for basin in pool}:
        raise typer.BadParameter(f"no basin is in the region {min(unknown_regions)!r}", param_hint="--without-region")
    if part is Part.PRIOR:
        model = learn_regional_model([basin for basin in pool if basin.region not in held_out_regions])
        save_regional_model(model, out or REGIONAL_MODEL_PATH)
        return
    recipe = Recipe(seed=seed)
    basins = pool + build_synthetic_pool(pool, recipe.synthetic_basin_count, seed)
    cache_directory = cache / f"seed_{seed}"
    cache_directory.mkdir(parents=True, exist_ok=True)
    training_basins = [basin for basin in basins if basin.region not in held_out_regions]
    save_networks(pretrain_networks(training_basins, cache_directory, recipe), out or PRETRAINED_PATH)


if __name__ == "__main__":
    typer.run(run_pretraining)
