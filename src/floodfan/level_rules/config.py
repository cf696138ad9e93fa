"""The configuration of a rule fit: what the rules forecast, and their form."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from floodfan.trees.c45.criteria import C45Options
from floodfan.utils.errors import InputError
from floodfan.utils.messages import LANGUAGES, Message

# M5 on the change, C4.5 on the change, C4.5 on the class, and a C4.5 rule set on the class. "best" compares them.
TREE_FORMS = "model", "rise", "class", "class_rules"
TREE_CHOICES = "readable", "best", *TREE_FORMS
DEFAULT_MAX_READABLE_RULE_COUNT = 12
DEFAULT_MAX_TREE_RULE_COUNT = 20
MAX_CLASS_COUNT = 10
MAX_RULE_COUNT = 100


@dataclass(frozen=True)
class RuleConfig:
    lead_steps: int
    class_limits: tuple[float, ...]  # increasing, in the target's unit
    class_names: tuple[str, ...]  # the lowest class first; empty if the classes are unnamed
    future_rain: str  # "unknown", or "observed" if the rain over the lead time is a feature
    tree: str  # one of TREE_CHOICES
    max_rules: int
    criterion: str  # of C4.5
    language: str  # of the reports

    def __post_init__(self) -> None:
        if not 0 < len(self.class_limits) < MAX_CLASS_COUNT:
            raise InputError(Message("level_rules.limit_count_invalid", maximum=MAX_CLASS_COUNT - 1))
        if (np.diff(self.class_limits) <= 0).any():
            raise InputError(Message("level_rules.limits_not_increasing", limits=self.class_limits))
        distinct_names = set(self.class_names) - {""}
        if self.class_names and not len(self.class_names) == len(distinct_names) == self.class_count:
            raise InputError(
                Message("level_rules.class_names_invalid", class_count=self.class_count, names=self.class_names)
            )
        if self.future_rain not in ("unknown", "observed"):
            raise InputError(Message("level_rules.future_rain_invalid", value=self.future_rain))
        C45Options(criterion=self.criterion)  # validates the criterion
        if self.language not in LANGUAGES:
            raise InputError(Message("level_rules.language_invalid", value=self.language, choices=LANGUAGES))
        if self.tree not in TREE_CHOICES:
            raise InputError(Message("level_rules.tree_invalid", value=self.tree, choices=TREE_CHOICES))
        if not (isinstance(self.max_rules, Integral) and self.class_count <= self.max_rules <= MAX_RULE_COUNT):
            raise InputError(
                Message(
                    "level_rules.max_rules_invalid",
                    value=self.max_rules,
                    minimum=self.class_count,
                    maximum=MAX_RULE_COUNT,
                )
            )

    @property
    def class_count(self) -> int:
        return len(self.class_limits) + 1

    def classify(self, levels: np.ndarray) -> np.ndarray:
        """Return the class index of each of `levels`. A level that equals a limit is in the class above it."""
        return np.searchsorted(self.class_limits, levels, side="right")

    def compute_class_probabilities(self, members: np.ndarray) -> np.ndarray:
        """Return the probabilities (case, class) that equally likely levels `members` (case, member) imply."""
        member_count = members.shape[1]
        counts_below = np.column_stack([np.count_nonzero(members < limit, axis=1) for limit in self.class_limits])
        return np.diff(counts_below, prepend=0, append=member_count) / member_count
