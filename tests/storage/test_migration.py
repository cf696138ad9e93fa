import json
import shutil
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from assertions import list_codes

import floodfan
from floodfan.fitting import pipeline
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION
from floodfan.level_rules.features import Feature
from floodfan.storage import cycles
from floodfan.storage.container import decode_npz
from floodfan.storage.cycles import compute_basis_digest, compute_scheme_digest
from floodfan.storage.migration_cache import CACHE_ENVIRONMENT_VARIABLE
from floodfan.storage.rules import EMBEDDED_SCHEME_CONTAINER, RULES_CONTAINER, write_rules
from floodfan.storage.schemes import SCHEME_CONTAINER
from floodfan.utils.messages import Message


@pytest.fixture(params=["format_1", "format_2"])
def earlier_directory(request, copy_samples):
    return copy_samples(request.param) / "scheme"


@pytest.fixture
def directory(format_1_samples):
    return format_1_samples / "scheme"


@pytest.fixture
def user_cache(stub_learner, monkeypatch, tmp_path):
    """Use the default cache directories, with the user's below `tmp_path`."""
    monkeypatch.delenv(CACHE_ENVIRONMENT_VARIABLE)
    monkeypatch.setattr("floodfan.storage.migration_cache.user_cache_path", lambda *_, **__: tmp_path / "user_cache")
    return tmp_path / "user_cache"


@pytest.fixture
def stub_holdout(monkeypatch, stored_scheme):
    """Replace the holdout fit by the stored evaluation, with half its CRPS."""
    trial = stored_scheme.trial
    scores = trial.scores.assign(crps_m3s=trial.scores.crps_m3s / 2)
    holdout = replace(trial, scores=scores, model_version=FORECAST_MODEL_VERSION)
    monkeypatch.setattr(pipeline, "_fit_and_evaluate_holdout", lambda *_: holdout)
    return holdout


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file() and path.name[0] != "."}


def test_migrated_scheme_forecasts_observed_flow(stored_scheme, stored_scheme_directory):
    table = stored_scheme.forecast(stored_scheme_directory.parent / "river.csv", at="2003-06-14", rain="observed").table
    np.testing.assert_allclose(table.q50, table.observed, rtol=0.25)


def test_scheme_is_learned_once_and_its_files_are_unchanged(earlier_directory, stub_learner, user_cache):
    original_files = read_files(earlier_directory)
    digests = {compute_scheme_digest(floodfan.load(earlier_directory)) for _ in range(2)}
    assert len(stub_learner) == 1
    assert len(digests) == 1
    assert read_files(earlier_directory) == original_files
    assert len(list(earlier_directory.glob(".floodfan-cache/*.zip"))) == 1
    assert not user_cache.exists()


def test_earlier_forecast_model_is_ignored(directory, edit_array, stored_scheme):
    for key in ("rain_known.last", "errors.experience", "trace.companion"):
        edit_array(directory / "scheme.npz", key, lambda values: values * np.nan)
    assert compute_scheme_digest(floodfan.load(directory)) == compute_scheme_digest(stored_scheme)


def test_progress_is_reported_only_while_learning(directory):
    stages = []
    for _ in range(2):
        floodfan.load(directory, progress=lambda stage, fraction: stages.append((stage.code, fraction)))
    assert stages == [("storage.migrating_scheme", 0), ("storage.migrating_scheme", 1)]


def test_user_cache_is_used_if_scheme_directory_is_unwritable(directory, stub_learner, user_cache):
    (directory / ".floodfan-cache").touch()  # unlike permissions, this also stops an administrator
    for _ in range(2):
        floodfan.load(directory)
    assert len(stub_learner) == 1
    assert len(list(user_cache.glob("*.zip"))) == 1


def test_scheme_loads_with_warning_if_no_cache_is_writable(directory, user_cache):
    (directory / ".floodfan-cache").touch()
    user_cache.touch()
    with pytest.warns(floodfan.MigrationWarning) as records:
        assert floodfan.load(directory).record.area_km2 == 300
    assert "storage.cache_unwritable" in [record.message.args[0].code for record in records]


def test_damaged_cache_is_replaced(directory, stub_learner, user_cache):
    floodfan.load(directory)
    (path,) = directory.glob(".floodfan-cache/*.zip")
    path.write_bytes(path.read_bytes()[:5000])
    for _ in range(2):
        floodfan.load(directory)
    assert len(stub_learner) == 2


def test_edited_original_is_not_served_from_cache(directory, edit_json):
    floodfan.load(directory)
    edit_json(directory / "scheme.json", {"record.description.levels_m.warning": 13.0})
    assert floodfan.load(directory).record.config.levels_m == {"warning": 13.0}


def test_interrupted_migration_is_repeated(directory, stub_learner, user_cache, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "fit_forecaster", raise_interrupt)
        floodfan.load(directory)
    floodfan.load(directory)
    assert len(stub_learner) == 1


def test_concurrent_loads_learn_once(directory, stub_learner, monkeypatch):
    fit_forecaster = pipeline.fit_forecaster

    def fit_slowly(*arguments, **options):
        time.sleep(0.5)
        return fit_forecaster(*arguments, **options)

    monkeypatch.setattr(pipeline, "fit_forecaster", fit_slowly)
    with ThreadPoolExecutor(3) as executor:
        digests = set(map(compute_scheme_digest, executor.map(floodfan.load, [directory] * 3)))
    assert len(stub_learner) == 1
    assert len(digests) == 1


def test_stored_scores_are_readable_with_warning(earlier_directory):
    with pytest.warns(floodfan.MigrationWarning):
        trial = floodfan.load(earlier_directory).trial
    stored_scores = pd.DataFrame(decode_npz((earlier_directory / "scheme.npz").read_bytes())["trial.scores"])
    pd.testing.assert_frame_equal(trial.scores, stored_scores)
    assert trial.model_version == 1


def test_outdated_scores_are_labelled_in_verdict_tables_and_pages(stored_scheme, directory, tmp_path):
    verdict = stored_scheme.verdict
    assert verdict.cautions[0].code == "reports.scores_outdated"
    *findings, _provenance = verdict.details
    assert {finding.code for finding in findings} == {"reports.earlier_model_finding"}
    stored_scheme.save(tmp_path / "saved")
    stored_scheme.forecast(directory.parent / "river.csv").save(tmp_path / "forecast")
    assert set(pd.read_csv(tmp_path / "saved" / "scores.csv").model_version) == {1}
    assert floodfan.load(tmp_path / "saved").trial.is_outdated
    for name in ("saved", "forecast"):
        heading = Message("pages.earlier_scores").render().replace("'", "&#39;")
        assert heading in (tmp_path / name / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("stub_optimizer")
def test_rescoring_repeats_holdout_fit_without_holdout_period(stored_scheme, stub_learner):
    rescored = stored_scheme.rescore()
    (training_record,) = stub_learner
    assert len(training_record) == stored_scheme.trial.first_row == rescored.trial.first_row
    assert rescored.trial.model_version == FORECAST_MODEL_VERSION
    assert rescored.earlier_trial is stored_scheme.trial
    assert rescored.forecaster is stored_scheme.forecaster


def test_rescore_command_keeps_original_and_earlier_scores(earlier_directory, stub_holdout, run_command):
    original_files = read_files(earlier_directory)
    earlier_scores = floodfan.load(earlier_directory).trial.scores
    assert run_command("rescore", earlier_directory)[0] == 0
    assert read_files(earlier_directory / earlier_directory.parent.name) == original_files
    with warnings.catch_warnings(action="error", category=floodfan.MigrationWarning):
        scheme = floodfan.load(earlier_directory)
    pd.testing.assert_frame_equal(scheme.trial.scores, stub_holdout.scores)
    pd.testing.assert_frame_equal(scheme.earlier_trial.scores, earlier_scores)
    assert "reports.scores_outdated" not in list_codes(scheme.verdict.cautions)
    assert "model_version" not in pd.read_csv(earlier_directory / "scores.csv")
    np.testing.assert_allclose(pd.read_csv(earlier_directory / "earlier_scores.csv").crps_m3s, earlier_scores.crps_m3s)


def test_rescore_command_continues_after_failure_and_skips_current_scheme(latest_samples, run_command):
    original_files = read_files(latest_samples / "scheme")
    assert run_command("rescore", latest_samples / "rules", latest_samples / "scheme")[0] == 2
    assert {"utils.error_in", "cli.scores_current"} <= run_command.printed.keys()
    assert read_files(latest_samples / "scheme") == original_files


@pytest.mark.filterwarnings("default::floodfan.MigrationWarning")
def test_forecast_command_notes_outdated_scores(directory, run_command, tmp_path):
    assert run_command("forecast", directory, directory.parent / "river.csv", "--out", tmp_path / "out")[0] == 0
    assert "api.scores_outdated" in run_command.printed


def test_scheme_digest_depends_on_every_learned_array(stored_scheme, monkeypatch):
    arrays = cycles.encode_forecast_model(stored_scheme.forecaster)
    digests = {compute_scheme_digest(stored_scheme)}
    for key, array in arrays.items():
        changed_arrays = arrays | {key: np.append(array, 1)}
        monkeypatch.setattr(cycles, "encode_forecast_model", lambda _, result=changed_arrays: result)
        digests.add(compute_scheme_digest(stored_scheme))
    assert len(digests) == len(arrays) + 1


def test_basis_digest_survives_rescoring(stored_scheme, stub_holdout):
    assert compute_basis_digest(stored_scheme.rescore().basis) == compute_basis_digest(stored_scheme.basis)


@pytest.fixture
def write_format_2_rules(copy_samples, stored_scheme_directory, tmp_path):
    """Return a function that writes rules with an embedded format 1 scheme, one of whose used features has `kind`."""

    def write_directory(kind):
        rules = floodfan.load(copy_samples("format_2") / "rules")
        features = list(rules.predictor.features)
        features[np.flatnonzero(rules.predictor.rules.used_feature_mask)[-1]] = Feature(kind, "level_m", 3)
        predictor = replace(rules.predictor, features=tuple(features))
        directory = tmp_path / "rules"
        directory.mkdir()
        write_rules(replace(rules, predictor=predictor, scheme=floodfan.load(stored_scheme_directory)), directory)

        metadata, arrays = RULES_CONTAINER.read(directory, lambda *contents: contents)
        del metadata["format"], metadata["scheme_model_version"]
        RULES_CONTAINER.write_bytes(directory, replace(RULES_CONTAINER, format=2).pack(metadata, arrays))
        for source, target in zip(SCHEME_CONTAINER.file_names, EMBEDDED_SCHEME_CONTAINER.file_names, strict=True):
            shutil.copy(stored_scheme_directory / source, directory / target)
        return directory

    return write_directory


@pytest.mark.parametrize(("kind", "is_stated"), [("scheme_flow", True), ("rise", False)])
def test_rules_state_changed_model_only_if_they_use_its_features(write_format_2_rules, kind, is_stated):
    rules = floodfan.load(write_format_2_rules(kind))
    assert ("level_rules.scheme_model_changed" in list_codes(rules.verdict.cautions)) == is_stated


def test_resaved_rules_keep_original_and_caution(write_format_2_rules):
    directory = write_format_2_rules("scheme_flow")
    original_files = read_files(directory)
    floodfan.load(directory).save(directory)
    assert read_files(directory / "format_2") == original_files
    assert json.loads((directory / "rules.json").read_bytes())["format"] == RULES_CONTAINER.format
    assert floodfan.load(directory).has_changed_inputs
