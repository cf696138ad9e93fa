import json
import shutil
from pathlib import Path

import numpy as np
import pytest

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "stored"
FORMAT_NAMES = sorted(directory.name for directory in SAMPLES_DIRECTORY.glob("format_*"))


@pytest.fixture
def copy_samples(tmp_path, stub_learner):
    """Return a function that copies the samples of one format, such as "format_1", and returns the copy."""
    return lambda format_name: shutil.copytree(SAMPLES_DIRECTORY / format_name, tmp_path / format_name)


@pytest.fixture(params=FORMAT_NAMES)
def samples(request, copy_samples):
    """A copy of the samples of each format."""
    return copy_samples(request.param)


@pytest.fixture
def format_1_samples(copy_samples):
    return copy_samples("format_1")


@pytest.fixture
def latest_samples(copy_samples):
    return copy_samples(FORMAT_NAMES[-1])


@pytest.fixture
def edit_json():
    """Return a function that sets dotted keys in a JSON file. A numeric key is a list index."""

    def edit(path, values_by_key):
        metadata = json.loads(path.read_bytes())
        for dotted_key, value in values_by_key.items():
            *parent_keys, key = (int(part) if part.isdigit() else part for part in dotted_key.split("."))
            parent = metadata
            for parent_key in parent_keys:
                parent = parent[parent_key]
            parent[key] = value
        path.write_text(json.dumps(metadata), "utf-8")

    return edit


@pytest.fixture
def edit_array():
    """Return a function that replaces the array `key` of an NPZ file by `transform(array)`."""

    def edit(path, key, transform):
        with np.load(path) as npz_file:
            arrays = dict(npz_file)
        np.savez(path, **arrays | {key: transform(arrays[key])})

    return edit
