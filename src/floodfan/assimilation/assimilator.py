"""From observations to assimilated states: the steps that forecasts share with the training of the error model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from floodfan.assimilation.analysis import AnalyzedHistory, Evidence
from floodfan.assimilation.branches import VariantRuns
from floodfan.assimilation.forgetting import find_cold_start_row
from floodfan.assimilation.quality_control import FaultClassifier
from floodfan.domain.basin import Basin
from floodfan.simulation.checkpoints import CheckpointSet, InputHasher, SimulationLog
from floodfan.simulation.driver import Driver
from floodfan.simulation.ensemble import OpenLoopSimulation
from floodfan.simulation.forcing_ensemble import Climatology, ForcingEnsemble, prepend_spin_up
from floodfan.simulation.members import MemberParameters, fill_flow
from floodfan.simulation.profile import BasinProfile


class PreparedHistory(NamedTuple):
    """A basin after its spin-up, with `evidence` for every row."""

    hasher: InputHasher  # which holds the history
    evidence: Evidence
    spin_up_step_count: int


class AssimilatedHistory(NamedTuple):
    """Rows are those of `log.history`, which starts `spin_up_step_count` steps before the basin, or within it."""

    log: SimulationLog
    open_loop: OpenLoopSimulation
    runs: VariantRuns
    spin_up_step_count: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Assimilator:
    """The runoff models of a basin, and the statistics of the `record` that they were fitted on."""

    record: Basin
    seed: int
    member_parameters: MemberParameters
    climatology: Climatology
    profile: BasinProfile
    is_short: bool = False  # whether `record` has too little flow to show what is typical of the river

    @cached_property
    def simulated_m3s(self) -> np.ndarray:
        """The (step,) mean flow of both runoff models in `record`, without updating."""
        return self.member_parameters.simulate_mean_flow(self.record)

    @cached_property
    def reference_record(self) -> Basin:
        """`record`, with the simulated flow wherever none was observed if it `is_short`."""
        return fill_flow(self.record, self.simulated_m3s) if self.is_short else self.record

    def prepare_history(self, basin: Basin) -> PreparedHistory:
        """Return `basin` after its spin-up, with no evidence from users or from neighbouring gauges."""
        history = prepend_spin_up(basin, self.record)
        spin_up_step_count = len(history) - len(basin)
        evidence = Evidence.build_empty(len(history))
        return PreparedHistory(InputHasher(history, evidence, self.profile), evidence, spin_up_step_count)

    def build_forcing(self, history: Basin) -> ForcingEnsemble:
        member_count = len(self.member_parameters.xinanjiang)
        return ForcingEnsemble(Driver(history), self.climatology, seed=self.seed, member_count=member_count)

    def assimilate(
        self,
        prepared: PreparedHistory,
        classifier: FaultClassifier,
        *,
        first_issue_row: int | None = None,
        checkpoint_sets: Sequence[CheckpointSet] = (),
        skips_forgotten_years: bool = False,
    ) -> AssimilatedHistory:
        """Run the models through `prepared`.

        With a `first_issue_row`, which is a row of the basin, they resume from the latest valid checkpoint, and serve
        only that row and later ones. With `skips_forgotten_years`, a cold start may replace a very old checkpoint: see
        `assimilation.forgetting`.
        """
        issue_row = None if first_issue_row is None else prepared.spin_up_step_count + first_issue_row
        log = SimulationLog(prepared.hasher, checkpoint_sets, issue_row)
        models = self.member_parameters.list_models()
        if skips_forgotten_years and issue_row is not None:
            rows = range(log.row_offset + log.start_row, issue_row)
            monthly_rain_mm = self.profile.monthly_rain_mm
            if row := find_cold_start_row(prepared.hasher.history, models, self.build_forcing, monthly_rain_mm, rows):
                log = SimulationLog(prepared.hasher, (), issue_row, row)
        forcing = self.build_forcing(log.history)
        open_loop = OpenLoopSimulation(log, forcing, self.member_parameters.xinanjiang)
        evidence = Evidence(*(values[log.row_offset :] for values in prepared.evidence))
        analysis = AnalyzedHistory(log, forcing, models, self.profile, classifier, evidence, open_loop.flow_m3s)
        return AssimilatedHistory(log, open_loop, VariantRuns(analysis), prepared.spin_up_step_count - log.row_offset)
