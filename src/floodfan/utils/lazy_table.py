"""A dataclass field for a table that few uses of a stored result need."""

import numpy as np
import pandas as pd


class LazyTable:
    """A field without a default. It accepts a structured array too, which becomes a DataFrame when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, table: pd.DataFrame | np.ndarray) -> None:
        vars(instance)[self._name] = table

    def __get__(self, instance: object, owner: type | None = None) -> pd.DataFrame:
        if instance is None:
            raise AttributeError(self._name)  # `dataclass` would take a value as the default
        fields = vars(instance)
        if isinstance(fields[self._name], np.ndarray):
            fields[self._name] = pd.DataFrame(fields[self._name])
        return fields[self._name]


def get_columns(instance: object, field_name: str, *column_names: str) -> list[np.ndarray]:
    """Return columns of the `LazyTable` field `field_name` of `instance`, without building its DataFrame."""
    table = vars(instance)[field_name]
    return [np.asarray(table[name]) for name in column_names]
