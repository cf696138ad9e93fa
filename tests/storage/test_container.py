import io
import json
import shutil
import zipfile

import numpy as np
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.storage.container import decode_npz
from floodfan.storage.schemes import SCHEME_CONTAINER


@pytest.mark.parametrize(
    ("file_name", "code"), [("scheme.json", "storage.metadata_missing"), ("scheme.npz", "storage.arrays_missing")]
)
def test_missing_file_is_named(samples, file_name, code):
    (samples / "scheme" / file_name).unlink()
    with raises_input_error(code, file=file_name):
        floodfan.load(samples / "scheme")


@pytest.mark.parametrize("file_name", ["scheme.json", "scheme.npz"])
def test_truncated_file_is_refused(samples, file_name):
    path = samples / "scheme" / file_name
    path.write_bytes(path.read_bytes()[:900])
    with raises_input_error("storage.corrupt"):
        floodfan.load(samples / "scheme")


def test_pickled_array_is_never_loaded(samples, edit_array):
    edit_array(samples / "scheme" / "scheme.npz", "sets", lambda values: values.astype(object))
    with raises_input_error("storage.corrupt"):
        floodfan.load(samples / "scheme")


def test_newer_format_is_refused(latest_samples):
    (latest_samples / "scheme" / "scheme.json").write_bytes(b'{"format": 99}')
    with raises_input_error("storage.newer_format", version=99):
        floodfan.load(latest_samples / "scheme")


def test_edited_key_is_named_with_both_values(latest_samples, edit_json):
    edit_json(latest_samples / "scheme" / "scheme.json", {"record.area_km2": 30.0})
    with raises_input_error("storage.key_edited", key="record.area_km2", value="30.0", saved_value="300.0"):
        floodfan.load(latest_samples / "scheme")


def test_edited_array_is_refused(latest_samples, edit_array):
    edit_array(latest_samples / "scheme" / "scheme.npz", "record.rain_mm", lambda values: 2 * values)
    with raises_input_error("storage.checksum_mismatch"):
        floodfan.load(latest_samples / "scheme")


def test_arrays_of_another_format_are_refused(format_1_samples, latest_samples):
    shutil.copy(latest_samples / "scheme" / "scheme.npz", format_1_samples / "scheme")
    with raises_input_error("storage.checksum_mismatch"):
        floodfan.load(format_1_samples / "scheme")


def test_name_warning_levels_and_whitespace_may_be_edited(samples, edit_json):
    path = samples / "scheme" / "scheme.json"
    edit_json(path, {"record.name": "戈枕", "record.description.levels_m.warning": 13.0})
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=4), "utf-8-sig", newline="\r\n")
    record = floodfan.load(samples / "scheme").record
    assert record.name == "戈枕"
    assert record.config.levels_m == {"warning": 13.0}


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5),
        np.empty((3, 0)),
        np.zeros(10_000),
        np.arange(24, dtype=np.float32).reshape(2, 3, 4),
        np.arange(6).reshape(2, 3).T,
        np.arange(3, dtype=">i4"),
        np.array([True, False]),
        np.array(["呈村", ""]),
        np.array(["2020-07-01"], "M8[s]"),
        np.array([("floods", 2.5, 3)], [("subset", "U6"), ("lead_h", float), ("cases", int)]),
        np.array([(2.5,)], [("niveau_é", float)]),
        np.empty(0, [("lead_h", float)]),
    ],
)
def test_packed_array_is_decoded_as_by_numpy(array):
    _, npz_bytes = SCHEME_CONTAINER.pack({}, {"values": array})
    decoded = decode_npz(npz_bytes)["values"]
    np.testing.assert_array_equal(decoded, array, strict=True)
    np.testing.assert_array_equal(np.load(io.BytesIO(npz_bytes))["values"], array, strict=True)
    assert decoded.flags.writeable


@pytest.mark.parametrize(("version", "name"), [((1, 0), "niveau_é"), ((2, 0), "niveau_é"), ((3, 0), "水位")])
def test_each_npy_version_is_decoded(version, name):
    array = np.array([(2.5,)], [(name, float)])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, archive.open("values.npy", "w") as file:
        np.lib.format.write_array(file, array, version)
    np.testing.assert_array_equal(decode_npz(buffer.getvalue())["values"], array, strict=True)


@pytest.mark.parametrize("content", [b"", b"rain_mm", b"\x93NUMPY\x01\x00\x03\x00{}\n"])
def test_invalid_npy_header_is_refused(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("values.npy", content)
    with pytest.raises(ValueError):
        decode_npz(buffer.getvalue())


@pytest.mark.parametrize("dtype", [object, [("value", object)]])
def test_array_that_needs_pickle_is_refused(dtype):
    buffer = io.BytesIO()
    np.savez(buffer, values=np.zeros(2, dtype))
    with pytest.raises(ValueError):
        decode_npz(buffer.getvalue())
