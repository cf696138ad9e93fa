"""Format 2: the migration of its metadata to format 3, which names the forecast model behind each result."""

from floodfan.storage.container import Metadata

MODEL_VERSION = 1  # of everything that formats 1 and 2 hold


def migrate_scheme(metadata: Metadata) -> Metadata:
    """Return the format 3 metadata of a scheme. `storage.migration` replaces its forecast model."""
    return metadata | {
        "model_version": MODEL_VERSION,
        "trial": metadata["trial"] | {"model_version": MODEL_VERSION},
        "earlier": None,
    }


def migrate_rules(metadata: Metadata) -> Metadata:
    """Return the format 3 metadata of level rules. Their arrays are the same in both formats."""
    return metadata | {"scheme_model_version": MODEL_VERSION if metadata["with_scheme"] else None}
