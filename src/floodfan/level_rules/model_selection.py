"""Learning rules of each form and size, and selecting among them by expanding-window cross-validation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from floodfan.level_rules.cases import Cases
from floodfan.level_rules.config import TREE_FORMS, RuleConfig
from floodfan.level_rules.features import Feature
from floodfan.level_rules.rule_list import RuleList, RulePath, build_rule_list
from floodfan.level_rules.spread import analyze_high_water
from floodfan.trees.c45.criteria import C45Options
from floodfan.trees.c45.tree import fit_tree
from floodfan.trees.dataset import Dataset
from floodfan.trees.model_tree import fit_model_tree
from floodfan.trees.rules.extraction import extract_rules
from floodfan.trees.structure import Condition
from floodfan.utils.messages import Message
from floodfan.utils.progress import Progress
from floodfan.utils.threads import run_in_threads
from floodfan.verification.scores import compute_sorted_crps

_CHANGE_CLASS_QUANTILES = 0.1, 0.3, 0.6, 0.85, 0.95  # the class limits of the form "rise"
# In independent cases.
_MIN_CHANGE_LEAF_SIZE = 80
_MIN_CLASS_LEAF_SIZE = 5
_SMOOTHING_WEIGHT = 150

_CANDIDATE_SIZES = 2, 4, 6, 8, 12, 16, 20, 30, 50, 75  # in rules
_FOLD_BOUNDARIES = 0.4, 0.55, 0.7, 0.85, 1  # as fractions of the cases; each fold is fitted on all earlier cases
_MAX_TRAINING_CASE_COUNT = 30_000
_MAX_SCORED_CASE_COUNT = 2000  # per fold
_MAX_CRPS_RATIO = 1.003  # to the best candidate's, within which the smallest candidate is selected


@dataclass(frozen=True, eq=False)
class RuleLearner:
    config: RuleConfig
    features: tuple[Feature, ...]
    cases_per_day: float
    cases_per_lead: float
    steps_per_day: float

    @property
    def correlated_case_count(self) -> int:
        """The cases that count as one independent case: those within a lead time, but within a day at most."""
        return max(round(min(self.cases_per_day, self.cases_per_lead)), 1)

    def learn_rules(self, form: str, cases: Cases, sizes: Sequence[int]) -> Iterator[tuple[int, RuleList]]:
        """Yield each of the increasing `sizes`, and a list of at most that many rules of `form` fitted to `cases`.

        The form "class_rules" determines its own size, so it yields only the last.
        """
        changes = cases.changes
        is_numeric = np.array([feature.is_numeric for feature in self.features])
        # Trees get the values rounded up. Their thresholds are then short, and split the exact values identically.
        multipliers = 10.0 ** np.array([feature.decimals for feature in self.features])
        rounded_table = np.ceil((cases.feature_values * multipliers).round(7)) / multipliers
        cases = cases._replace(feature_values=np.asfortranarray(cases.feature_values))  # rules read it by column
        has_datum = np.array([feature.has_datum for feature in self.features])
        high_water = analyze_high_water(self.features, cases, self.steps_per_day)
        build_rules = partial(
            build_rule_list,
            form,
            cases=cases,
            high_water=high_water,
            cases_per_lead=self.cases_per_lead,
            scale_feature_mask=is_numeric & ~has_datum & (cases.feature_values.min(axis=0) >= 0),
        )
        min_leaf_size = max(min(_MIN_CHANGE_LEAF_SIZE * self.correlated_case_count, len(changes) // 10), 2)

        if form == "model":
            split_level = high_water.split_level
            model_tree = fit_model_tree(
                rounded_table,
                changes,
                regressor_mask=is_numeric,
                max_leaves=self.config.max_rules,
                min_row_count=min_leaf_size,
                smoothing=_SMOOTHING_WEIGHT * self.correlated_case_count,
                root_split=None if split_level is None else (0, round(split_level, self.features[0].decimals)),
            )
            for size in sizes:
                pruned = model_tree.prune_weakest_links(model_tree.leaf_cost, size)
                yield size, build_rules(list(pruned.iter_paths()), coefficients=pruned.coefficients[pruned.leaves])
            return

        if form == "rise":
            labels = np.unique(np.quantile(changes, _CHANGE_CLASS_QUANTILES)).searchsorted(changes)
        else:
            labels = self.config.classify(cases.future_levels)
            min_leaf_size = _MIN_CLASS_LEAF_SIZE * self.correlated_case_count
        dataset = Dataset.from_arrays(rounded_table, labels)
        options = C45Options(criterion=self.config.criterion, min_weight=min_leaf_size)
        if form == "class_rules":
            yield sizes[-1], build_rules(self._extract_rule_paths(dataset, options, cases.current_levels, sizes[-1]))
            return
        tree = fit_tree(dataset, options)
        for size in sizes:
            yield size, build_rules(list(tree.prune_weakest_links(tree.leaf_errors, size).iter_paths()))

    def _extract_rule_paths(
        self, dataset: Dataset, options: C45Options, current_levels: np.ndarray, max_rules: int
    ) -> list[RulePath]:
        """Return a C4.5 rule set, with a fallback rule for each current class before its default.

        Without them, a high-water case that matches no generalised rule would get the default's low-water forecast.
        """
        fallback_rules: list[RulePath] = [
            (Condition(0, ">", limit),)
            for limit in self.config.class_limits
            if current_levels.min() <= limit < current_levels.max()
        ]
        fallback_rules = fallback_rules[: max_rules - self.config.class_count]
        *paths, default = extract_rules(dataset, options, max_rules=max_rules - 1 - len(fallback_rules)).conditions
        return [*paths, *reversed(fallback_rules), default]


def select_rule_list(learner: RuleLearner, cases: Cases, progress: Progress) -> tuple[RuleList, pd.DataFrame]:
    """Return the smallest rule list with nearly the best cross-validated CRPS, and the table of candidates.csv."""
    config = learner.config
    case_count = len(cases.rows)
    forms = TREE_FORMS if config.tree == "best" else (config.tree,)
    sizes = [*(size for size in _CANDIDATE_SIZES if size < config.max_rules), config.max_rules]
    folds = list(pairwise(round(fraction * case_count) for fraction in _FOLD_BOUNDARIES))
    # If there are very many correlated cases, a subsample is enough to compare the candidates.
    stride = min(math.ceil(case_count / _MAX_TRAINING_CASE_COUNT), learner.correlated_case_count)
    subsample_learner = replace(
        learner, cases_per_day=learner.cases_per_day / stride, cases_per_lead=learner.cases_per_lead / stride
    )
    crps_by_task = {}

    def score_fold(task: tuple[str, int, int]) -> None:
        form, start, stop = task
        training_stop = cases.rows.searchsorted(cases.rows[start] - config.lead_steps)
        training_cases = cases.select(slice(0, training_stop, stride))
        test_cases = cases.select(slice(start, stop, math.ceil((stop - start) / _MAX_SCORED_CASE_COUNT)))
        rule_lists = subsample_learner.learn_rules(form, training_cases, sizes)
        crps_by_task[task] = {size: _compute_mean_crps(rules, test_cases) for size, rules in rule_lists}

    for index, form in enumerate(forms):
        progress(Message("level_rules.progress_comparing"), index / len(forms))
        run_in_threads(score_fold, [(form, *fold) for fold in reversed(folds)])
    mean_crps = {form: pd.DataFrame([crps_by_task[form, *fold] for fold in folds]).mean() for form in forms}
    candidates = pd.concat(mean_crps, names=["tree", "max_rules"]).reset_index(name="crps")
    near_best = candidates[candidates.crps <= _MAX_CRPS_RATIO * candidates.crps.min()]
    selected = near_best.sort_values(["max_rules", "crps"]).iloc[0]
    ((_, rules),) = learner.learn_rules(selected.tree, cases, [int(selected.max_rules)])
    return rules, candidates.assign(chosen=candidates.index == selected.name)


def _compute_mean_crps(rules: RuleList, cases: Cases) -> float:
    rule_indices, locations, scales = rules.evaluate(cases.feature_values, cases.current_levels)
    standardized_levels = (cases.future_levels - locations) / scales
    return float((scales * compute_sorted_crps(rules.residuals[rule_indices], standardized_levels)).mean())
