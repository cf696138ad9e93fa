"""An upload as the source of a record: which of its files are settings, and what configuration they make."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from floodfan.domain.basin_config import BasinConfig, DirectoryMember, FileConfig
from floodfan.domain.reservoir import ReservoirConfig
from floodfan.domain.settings import KNOWN_NAMES, Settings, normalize_name
from floodfan.io.basin_config import parse_basin_config
from floodfan.io.data_files import expand_paths, is_data_file
from floodfan.io.files import confine_paths, describes_system, read_toml
from floodfan.io.records import is_basin_config
from floodfan.io.settings import SettingsSource
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.reading_options import ReadingOptions
from floodfan.workspace.store import Workspace
from floodfan.workspace.uploads import get_upload, get_upload_directory, hide_directory

type TomlRole = Literal["system", "basin", "reservoir", "settings", "parameters"]


@dataclass(frozen=True)
class UploadSource:
    directory: Path
    file_names: list[str]
    options: ReadingOptions

    @cached_property
    def _tomls(self) -> dict[Path, dict[str, Any]]:
        paths = (self.directory / name for name in self.file_names)
        return {path: read_toml(path) for path in paths if is_basin_config(path)}

    def find_toml(self, *roles: TomlRole) -> Path | None:
        """Return the one TOML file that has any of `roles`, by its keys. Raise InputError if there are several."""
        paths = [path for path, settings in self._tomls.items() if _classify_toml(settings) in roles]
        if len(paths) > 1:
            raise InputError(Message("building.several_tomls", names=paths[:5]))
        return paths[0] if paths else None

    def get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def get_fit_settings(self) -> SettingsSource:
        """Return the uploaded settings or given parameters of a single basin."""
        path = self.find_toml("settings", "parameters")
        return {"fixed_from": str(path)} if path and path == self.find_toml("parameters") else path

    def build_config(self, name: str | None = None) -> BasinConfig:
        """Return the configuration of a single basin: its basin.toml, if it has one, under the page's options."""
        config = BasinConfig()
        if path := self.find_toml("basin"):
            config = parse_basin_config(read_toml(path), path)
        if not config.reservoir and (reservoir_path := self.find_toml("reservoir")):
            config = config.override_with(parse_basin_config({"reservoir": reservoir_path.name}, reservoir_path))
        files = []
        columns = dict(config.columns)
        for data_path, entry, is_only_file in self._list_files(config, path.parent if path else self.directory):
            options = self.options.get_file_options(self.get_relative_name(data_path))
            if options.is_skipped:
                continue
            values = entry.model_dump(exclude_unset=True) | options.build_settings() | {"path": str(data_path)}
            values["columns"] = entry.columns | options.build_columns()
            files.append((FileConfig if is_only_file else DirectoryMember).model_validate(values))
            if options.shares_columns:
                columns |= options.build_columns()
        if not files and not config.database:
            raise InputError(Message("building.no_data_files"))
        default_name = PurePosixPath(self.get_relative_name(Path(files[0].path)) if files else "basin").parts[0]
        own = BasinConfig(files=files, columns=columns, name=name or config.name or Path(default_name).stem)
        return config.override_with(self.options.build_config()).override_with(own)

    def _list_files(self, config: BasinConfig, directory: Path) -> Iterator[tuple[Path, FileConfig, bool]]:
        """Yield each data file, the entry of `config.files` that names it, and whether that entry names no other."""
        for entry in config.files:
            paths = expand_paths(entry, directory)
            for path in paths:
                yield path, entry, len(paths) == 1
        if config.files:
            return
        named_paths = {
            path.parent / text for path, settings in self._tomls.items() for text in _list_texts(settings)
        } | self._tomls.keys()
        paths = [path for name in self.file_names if (path := self.directory / name) not in named_paths]
        paths = list(filter(is_data_file, paths)) or paths
        for path in paths:
            yield path, FileConfig(path=""), len(paths) == 1


@contextmanager
def open_upload(workspace: Workspace, upload_id: int | None, options: ReadingOptions) -> Iterator[UploadSource]:
    """Within the block, readers reach only the upload's own files, and errors name them by their relative paths."""
    upload = get_upload(workspace, upload_id)
    directory = get_upload_directory(workspace, upload)
    try:
        with confine_paths(directory):
            yield UploadSource(directory, upload.file_names, options)
    except InputError as error:
        raise InputError(hide_directory(error.message, directory)) from None


def _classify_toml(settings: dict[str, Any]) -> TomlRole:
    keys = settings.keys()
    if describes_system(settings):
        return "system"
    if not keys.isdisjoint(Settings.model_fields):
        return "settings"
    if not keys.isdisjoint(ReservoirConfig.model_fields.keys() - BasinConfig.model_fields.keys()):
        return "reservoir"
    return "parameters" if any(normalize_name(key) in KNOWN_NAMES for key in keys) else "basin"


def _list_texts(value: Any) -> Iterator[str]:
    """Yield every string in a TOML `value`. A file that one of them names is a curve or an outline, not a record."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_texts(item)
