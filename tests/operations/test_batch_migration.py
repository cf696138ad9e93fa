import shutil

import floodfan
from floodfan.operations.batch_migration import migrate_schemes
from floodfan.utils.progress import ignore_progress


class InProcessCluster:
    """The `run_jobs` of a `Cluster`, in this process, where the stub learner applies."""

    def run_jobs(self, execute, jobs):
        for key, job in jobs:
            try:
                yield key, execute(job)
            except floodfan.InputError as error:
                yield key, error


def test_each_scheme_is_migrated_once_and_failure_affects_one(stored_scheme_directory, stub_learner, tmp_path):
    damaged_directory = shutil.copytree(stored_scheme_directory, tmp_path / "damaged")
    (damaged_directory / "scheme.npz").write_bytes(b"")
    current_directory = stored_scheme_directory.parents[1] / "format_3" / "scheme"
    directories = [damaged_directory, tmp_path / "missing", current_directory, *[stored_scheme_directory] * 2]
    for _ in range(2):
        errors = migrate_schemes(directories, InProcessCluster(), ignore_progress)
        assert {directory: error.code for directory, error in errors.items()} == {damaged_directory: "storage.corrupt"}
    floodfan.load(stored_scheme_directory)
    assert len(stub_learner) == 1
