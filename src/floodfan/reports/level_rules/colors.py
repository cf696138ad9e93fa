"""The colour of each class of level rules: that of its warning stage, or else a grey."""

import re

import numpy as np

from floodfan.level_rules.fitted_rules import FittedRules
from floodfan.reports.formatting import STAGE_COLORS
from floodfan.utils.text import normalize_text

# Ascending. A pattern must match a whole name, so that "below warning" and 未超警 have no stage.
_NAME_PATTERNS = {
    "blue": "near warning|blue|接?近警戒?|蓝色?",
    "yellow": "warning|yellow|警戒?|黄色?",
    "orange": "guaranteed?|orange|保证?|橙色?",
    "red": "record|red|历史(?:最[高大])?|红色?",
}
_NAME_TEMPLATE = "(?:above |over |超过?|达到?)?(?:{})(?: level| stage| flow|水位|流量|预警)?(?:及?以上)?"
_CSS_COLORS = {"blue": "#1f5fa8", "yellow": "#ffd92e", "orange": "#f58a1f", "red": "#b3261e"}
_GREY_RANGE = 220, 90


def find_class_stages(fitted: FittedRules) -> list[str | None]:
    """Return the warning colour of each class, the lowest first, or None for a class below every stage.

    A class has a stage if its name is that of one, or if its lower limit reaches one of basin.toml. Higher classes
    have at least that stage.
    """
    config = fitted.config
    basin_config = fitted.record.config
    thresholds = {"level_m": basin_config.levels_m, "flow_m3s": basin_config.flows_m3s}.get(fitted.record.target, {})
    names = config.class_names or ("",) * config.class_count
    reached_colors = set()
    stages = []
    for name, lower_limit in zip(names, (-np.inf, *config.class_limits), strict=True):
        text = normalize_text(name).replace("_", " ")
        reached_colors |= {
            color for color, pattern in _NAME_PATTERNS.items() if re.fullmatch(_NAME_TEMPLATE.format(pattern), text)
        }
        reached_colors |= {STAGE_COLORS[stage] for stage, threshold in thresholds.items() if lower_limit >= threshold}
        stages.append(next((color for color in reversed(_NAME_PATTERNS) if color in reached_colors), None))
    return stages


def get_class_colors(fitted: FittedRules) -> list[str]:
    """Return a CSS colour for each class, the lowest first. Greys darken with the class."""
    stages = find_class_stages(fitted)
    greys = np.linspace(*_GREY_RANGE, len(stages)).astype(int).tolist()
    return [_CSS_COLORS[stage] if stage else "#" + f"{grey:02x}" * 3 for stage, grey in zip(stages, greys, strict=True)]
