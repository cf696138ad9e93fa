"""The time and size of a scheme's document, with its own floods and with them repeated to the maximum number.

python benchmarks/scheme_document.py SCHEME
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import floodfan
from floodfan.domain.settings import MAX_FLOOD_COUNT


def repeat_floods(scheme, flood_count):
    """Return `scheme` with copies of its floods, each under its own name."""
    study = scheme.trial.floods
    table = study.table.iloc[np.arange(flood_count) * len(study.table) // flood_count]
    names = [f"{name[:7]}{index:03}" for index, name in enumerate(table.flood)]
    steps = study.hydrographs.groupby("flood")
    hydrographs = pd.concat(
        steps.get_group(original).assign(flood=name) for original, name in zip(table.flood, names, strict=True)
    )
    study = replace(study, table=table.assign(flood=names).reset_index(drop=True), hydrographs=hydrographs)
    return replace(scheme, trial=replace(scheme.trial, floods=study))


def measure_document(scheme, path):
    start_s = time.process_time()
    floodfan.write_document(scheme, path, overwrite=True)
    elapsed_s = time.process_time() - start_s
    print(f"{len(scheme.trial.floods.table)} floods: {elapsed_s:.1f} s of CPU, {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    floodfan.use_language("zh")
    scheme = floodfan.load(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        for measured_scheme in (scheme, repeat_floods(scheme, MAX_FLOOD_COUNT)):
            measure_document(measured_scheme, Path(directory) / "scheme.docx")
