"""Format 3: the migration of its metadata to format 4, which adds the structure, the regional prior and donors."""

from floodfan.storage.container import Metadata


def migrate_scheme(metadata: Metadata) -> Metadata:
    """Return the format 4 metadata of a scheme. Each earlier one is the textbook model, fitted on a long record."""
    return metadata | {
        "settings": metadata["settings"] | {"structure": "textbook"},
        "short_record": False,
        "donors": [],
    }


def migrate_rules(metadata: Metadata) -> Metadata:
    """Return the format 4 metadata of level rules, which adds a reservoir's columns and the features' references."""

    def add_references(features: list[Metadata]) -> list[Metadata]:
        return [feature | {"reference": []} for feature in features]

    changes = metadata["changes"]
    return metadata | {
        "record": metadata["record"] | {"pool_columns": {}},
        "attributes": add_references(metadata["attributes"]),
        "changes": changes
        and changes | {key: add_references(changes[key]) for key in ("inputs_gained", "inputs_lost")},
    }
