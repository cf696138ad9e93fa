"""The method of a scheme: its model, its calibration, and the steps of a forecast."""

from collections.abc import Iterator

from floodfan.forecasting.scheme import FittedScheme
from floodfan.inference.sampling import SAMPLING_METHODS
from floodfan.reports.document.blocks import Block, BulletList, Column, Heading, Paragraph, Table
from floodfan.reports.document.cells import PASS_MARK, format_signed
from floodfan.reports.formatting import format_decimal, join_sentences
from floodfan.reports.summaries.provenance import describe_provenance
from floodfan.utils.messages import Message


def build_method_chapter(scheme: FittedScheme) -> Iterator[Block]:
    yield Heading(Message("document.method"))
    yield Heading(Message("document.model"), "Heading2")
    yield from _describe_model(scheme)
    yield Heading(Message("document.calibration"), "Heading2")
    yield from _describe_calibration(scheme)
    yield Heading(Message("document.updating"), "Heading2")
    yield Paragraph(Message("document.updating_steps"))
    steps = "quality_control", "assimilation", "simulation", "error_model"
    yield BulletList([Message(f"document.step_{step}") for step in steps])
    yield Paragraph(Message("document.forecast_inputs", inputs=list(_list_inputs(scheme))))


def _describe_model(scheme: FittedScheme) -> Iterator[Block]:
    record = scheme.record
    yield Paragraph(Message("document.xinanjiang", step_h=record.step_h))
    processes = ["snow"] if scheme.has_snow else []
    processes += ["evaporation", "runoff", "sources", "routing"]
    yield BulletList([Message(f"document.process_{process}") for process in processes])
    if scheme.provenance.structure == "extended":
        yield Paragraph(Message("document.extensions"))
        extensions = "rain_coefficient", "infiltration_excess", "surface_store", "channel_store"
        yield BulletList([Message(f"document.process_{process}") for process in extensions])
    if record.is_routed:
        yield Paragraph(Message("document.muskingum"))
        yield Paragraph("S = KE [XE · I + (1 − XE) · O]", style="Formula")
    if record.is_segmented:
        yield Paragraph(Message("document.segment_start"))


def _describe_calibration(scheme: FittedScheme) -> Iterator[Block]:
    posterior = scheme.posterior
    has_observations = scheme.provenance.gauged_day_count or scheme.provenance.flood_mark_count
    if posterior.names and not has_observations:
        yield Paragraph(Message("document.prior_only"))
    elif posterior.names:
        yield Paragraph(
            join_sentences(
                Message("document.bayesian_calibration", method=SAMPLING_METHODS[posterior.method].title),
                Message("reports.independent_errors") if scheme.settings.is_per_flood else None,
            )
        )
    provenance = join_sentences(*describe_provenance(scheme))
    structure_scores = scheme.provenance.structure_scores
    if len(structure_scores) < 2:
        yield Paragraph(provenance)
        return
    table = _build_structure_table(scheme)
    yield Paragraph(provenance, [table])
    yield table


def _build_structure_table(scheme: FittedScheme) -> Table:
    provenance = scheme.provenance
    columns = (
        Column(Message("document.structure"), is_left_aligned=True),
        Column(Message("document.snow")),
        Column(Message("document.log_score")),
        Column(Message("document.peak_pass_rate"), "%"),
        Column(Message("document.chosen")),
    )
    rows = [
        (
            Message(f"document.structure_{row.Index}"),
            Message("document.with_snow" if row.snow else "document.without_snow"),
            format_signed(row.log_score, 1),
            format_decimal(100 * row.peak_pass_rate, 0),
            PASS_MARK if (row.Index, row.snow) == (provenance.structure, scheme.has_snow) else "",
        )
        for row in provenance.structure_scores.itertuples()
    ]
    return Table(Message("document.candidate_table"), columns, rows, Message("document.candidate_note"))


def _list_inputs(scheme: FittedScheme) -> Iterator[Message]:
    yield Message("document.input_rain")
    if scheme.has_snow:
        yield Message("document.input_temperature")
    if scheme.record.inflows:
        yield Message("document.input_inflow")
    yield Message("document.input_flow")
