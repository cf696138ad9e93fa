"""The parameters of a scheme, with their uncertainty and the convergence of their sampling."""

from collections.abc import Iterator
from functools import partial

from floodfan.forecasting.scheme import FittedScheme
from floodfan.hydrology.basin_model import PARAMETERS
from floodfan.inference.diagnostics import MAX_RHAT, MIN_ESS
from floodfan.reports.document.blocks import Block, Cell, Column, Emphasis, Heading, Paragraph, Picture, Table
from floodfan.reports.figures.diagnostics import plot_marginals
from floodfan.reports.figures.registry import build_chart
from floodfan.reports.formatting import describe_range, format_decimal, format_to_resolution, join_sentences
from floodfan.utils.formatting import MISSING_VALUE
from floodfan.utils.messages import Message
from floodfan.utils.quantiles import compute_interval_percents, format_quantile_column

_MAX_GIVEN_DIGIT_COUNT = 6
_OPTIMIZED_DIGIT_COUNT = 4


def build_parameter_chapter(scheme: FittedScheme) -> Iterator[Block]:
    posterior = scheme.posterior
    yield Heading(Message("document.parameters"))
    yield Heading(Message("document.parameter_values"), "Heading2")
    table = _build_parameter_table(scheme)
    yield Paragraph(Message("document.parameters_belong_to_step", step_h=scheme.record.step_h), [table])
    yield table
    if not posterior.names:
        return
    yield Heading(Message("document.parameter_uncertainty"), "Heading2")
    marginals = Picture(
        Message("document.marginals_figure"),
        Message("document.marginals_alt_text", names=posterior.names),
        partial(plot_marginals, posterior),
        Message("document.marginals_note"),
    )
    diagnostics = Message(
        "document.sampling_diagnostics",
        count=posterior.draws.shape[0],
        draw_count=posterior.draws.shape[1],
        rhat=posterior.rhat.max(),
        max_rhat=MAX_RHAT,
        ess=posterior.ess.min(),
        min_ess=MIN_ESS,
    )
    outcome = Message("document.converged" if posterior.converged else "document.not_converged")
    yield Paragraph(join_sentences(diagnostics, outcome), [marginals])
    yield marginals
    if len(scheme.sensitivity):
        sensitivity = Picture(
            Message("document.sensitivity_figure"),
            Message("document.sensitivity_alt_text", names=list(scheme.sensitivity.index)),
            partial(build_chart, scheme, "sensitivity"),
            Message("pages.sensitivity_help", parameter_count=len(scheme.sensitivity)),
        )
        yield Paragraph(Message("document.sensitivity", names=list(scheme.sensitivity.index[:3])), [sensitivity])
        yield sensitivity


def _build_parameter_table(scheme: FittedScheme) -> Table:
    percent = scheme.settings.band_percent
    quantile_columns = [format_quantile_column(edge) for edge in compute_interval_percents(percent)]
    columns = [
        Column(Message("pages.parameter")),
        Column(Message("document.meaning"), is_left_aligned=True),
        Column(Message("pages.unit")),
        Column(Message("document.parameter_value")),
        Column(Message("document.source")),
    ]
    is_sampled = bool(scheme.posterior.names)
    if is_sampled:
        columns += [Column(Message("pages.interval", percent=percent)), Column("R-hat")]
    rows = []
    for name, row in scheme.parameters.to_dict("index").items():
        uncertainty: list[Cell] = [MISSING_VALUE] * 2
        if row["source"] == "sampled":
            value, low, high = (format_to_resolution(row[column], row["sd"]) for column in ("value", *quantile_columns))
            rhat = format_decimal(row["rhat"], 3)
            uncertainty = [describe_range(low, high), rhat if row["rhat"] <= MAX_RHAT else Emphasis(rhat)]
        else:
            digit_count = _MAX_GIVEN_DIGIT_COUNT if row["source"] == "given" else _OPTIMIZED_DIGIT_COUNT
            value = f"{row['value']:.{digit_count}g}".replace("-", "−")
        parameter = PARAMETERS[name]
        cells = [name, parameter.meaning, parameter.unit_label or MISSING_VALUE, value]
        rows.append([*cells, Message(f"document.source_{row['source']}"), *(uncertainty if is_sampled else ())])
    return Table(
        Message("document.parameter_table"), columns, rows, Message("document.parameter_note") if is_sampled else ""
    )
