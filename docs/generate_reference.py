"""Rewrite the generated regions of docs/reference from the code. Run it as `python docs/generate_reference.py`.

A region lies between the lines `<!-- generated: NAME -->` and `<!-- end generated -->`. `RENDERERS` maps each NAME to
the function that returns its Markdown. The description of a configuration key is its field's attribute docstring.
"""

import ast
import inspect
import json
import re
import tempfile
import types
from annotationlib import Format
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAliasType, TypeVar, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import floodfan
from floodfan.cli.main import app
from floodfan.domain import basin_config, reservoir, settings
from floodfan.domain.release_limits import PlanningSettings
from floodfan.domain.variables import CANONICAL_NAMES
from floodfan.forecasting.scheme import FORECAST_MODEL_VERSION
from floodfan.hydrology.extended_xinanjiang import EXTENSION_PARAMETERS
from floodfan.hydrology.routing import REACH_PARAMETERS
from floodfan.hydrology.snow import SNOW_PARAMETERS
from floodfan.hydrology.xinanjiang import XINANJIANG_PARAMETERS
from floodfan.io import river_system
from floodfan.io.tables import labels, units
from floodfan.operations.archive import ARCHIVE_FORMAT
from floodfan.server.app import create_app
from floodfan.storage.rules import RULES_CONTAINER
from floodfan.storage.schemes import SCHEME_CONTAINER
from floodfan.storage.states import STATE_FORMAT
from floodfan.storage.systems import SYSTEM_CONTAINER
from floodfan.verification.grades import Tolerances
from floodfan.workspace.settings import WorkspaceSettings
from floodfan.workspace.store import WORKSPACE_FORMAT

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
REGION_PATTERN = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end generated -->)", re.DOTALL)
LINE_LENGTH = 116

# Public members that are inherited, or belong to a class outside floodfan.api. A class in floodfan.api also shows all
# its own public members, and every class shows the section "Attributes:" of its docstring.
LISTED_MEMBERS = {
    "ArchivedForecast": "outlook",
    "Basin": "until table",
    "C45Classifier": "fit predict predict_proba get_n_leaves get_depth export_text extract_rules",
    "Forecast": "outlook chance_above",
    "LevelForecast": "probabilities chance_of_reaching",
    "Posterior": "converged log_density table summary to_arviz",
    "RiverSystem": "until",
    "Routing": "outlook chance_above",
    "Workspace": "close",
}
# The header parser classifies these examples, so the table cannot disagree with it.
EXAMPLE_HEADERS = (
    "rain,rainfall,precipitation,prcp,P,DRP,降水,雨量,pet,evap,evaporation,ET0,E,DYE,蒸发,"
    "flow,discharge,streamflow,runoff,inflow,Q,INQ,流量,入库流量,level,stage,Z,水位,temp,temperature,T,气温,"
    "tmax,最高气温,tmin,最低气温,upstream,release,上游流量,event,洪号,station,STCD,站码,time,date,TM,时间,日期"
)
TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean"}
LIMIT_FORMATS = {
    "ge": "≥ {}",
    "gt": "> {}",
    "le": "≤ {}",
    "lt": "< {}",
    "min_length": "length ≥ {}",
    "max_length": "length ≤ {}",
}


def render_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table, without the columns that are empty in every row."""
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in rows]
    indices = [index for index in range(len(headers)) if any(row[index] for row in cells)]
    lines = [headers, ["---"] * len(headers), *cells]
    return "\n".join(f"| {' | '.join(line[index] for index in indices)} |" for line in lines)


def render_code_block(text: str) -> str:
    """Return a block of plain text, because the tests run every block that is marked as Python."""
    return f"```text\n{text}\n```"


def join_code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def walk_commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from walk_commands(command, f"{prefix}{name} ")
        else:
            yield f"{prefix}{name}", command


def format_parameter(parameter: Any) -> str:
    """Return a command's argument or option as it is typed."""
    if parameter.param_type_name == "argument":
        return str(parameter.metavar)
    metavar = "" if parameter.is_flag else parameter.metavar or parameter.name.upper()
    return f"{parameter.opts[0]} {metavar}".strip()


def render_commands() -> str:
    sections = []
    for name, command in walk_commands(typer.main.get_command(app)):
        parameters = sorted(command.params, key=lambda parameter: parameter.param_type_name)
        usage = [
            format_parameter(parameter) if parameter.required else f"[{parameter.metavar.strip('[]')}]"
            for parameter in parameters
            if parameter.required or parameter.param_type_name == "argument"
        ]
        rows = []
        for parameter in parameters:
            has_default = parameter.default not in (None, "") and parameter.default is not False
            default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
            rows.append((f"`{format_parameter(parameter)}`", default, parameter.help))
        sections += [
            f"### {name}",
            inspect.cleandoc(command.help),
            f"    floodfan {name} {' '.join([*usage, '[OPTIONS]'])}",
            render_table(("Argument or option", "Default", "Description"), rows),
        ]
    return "\n\n".join(sections)


def render_signature(name: str, function: Any) -> str:
    """Return the signature as a code block. A default that is a function is shown by name, not by address."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    signature = signature.replace(parameters=parameters)
    if inspect.isclass(function):
        signature = signature.replace(return_annotation=signature.empty)
    text = signature.format(max_width=LINE_LENGTH - len(name), quote_annotation_strings=False)
    return render_code_block(name + re.sub(r"<function (\w+) at \w+>", r"\1", text))


def render_docstring(value: Any) -> str:
    """Return the docstring of `value`, with each line of the form `name, name: text` as a list item."""
    text = inspect.cleandoc(value.__doc__ or "").replace("Attributes:\n", "Attributes:\n\n")
    return re.sub(
        r"(?m)^(?:    )?([a-z_\d]+(?:, \w+)*): ", lambda match: f"- {join_code(match[1].split(', '))}: ", text
    )


def render_class(name: str, public_class: type) -> Iterator[str]:
    if name in ("Archive", "C45Classifier", "Workspace"):  # users construct these, and functions return the others
        yield render_signature(name, public_class)
    yield render_docstring(public_class)
    own_names = vars(public_class) if public_class.__module__.startswith("floodfan.api.") else ()
    for member_name in (*own_names, *LISTED_MEMBERS.get(name, "").split()):
        if member_name.startswith("_") or member_name == "from_result":
            continue
        member = getattr(public_class, member_name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield render_signature(f"{name}.{member_name}", member)
        else:
            yield render_code_block(f"{name}.{member_name}")
        yield render_docstring(member) or ("The summary that the command prints." if member_name == "verdict" else "")


def render_functions() -> str:
    sections = []
    for name in sorted(floodfan.__all__):
        if inspect.isfunction(function := getattr(floodfan, name)):
            sections += [f"### {name}", render_signature(f"floodfan.{name}", function), render_docstring(function)]
    return "\n\n".join(sections)


def render_classes() -> str:
    sections = []
    for name in sorted(floodfan.__all__):
        if inspect.isclass(public_class := getattr(floodfan, name)):
            sections += [f"### class {name}", *render_class(name, public_class)]
    return "\n\n".join(filter(None, sections))


def render_routes() -> str:
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(floodfan.Workspace(Path(directory), create=True)) as workspace,
    ):
        document = create_app(workspace).openapi()
    rows_by_tag = defaultdict(list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            role = operation["security"][0]["bearer"][0] if operation.get("security") else "none"
            summary = operation.get("description", operation["summary"])
            rows_by_tag[operation["tags"][0]].append((method.upper(), f"`{path}`", role, summary))
    return "\n\n".join(
        f"### {tag.replace('_', ' ').capitalize()}\n\n{render_table(('Method', 'Path', 'Role', 'Summary'), rows)}"
        for tag, rows in rows_by_tag.items()
    )


@cache
def read_field_descriptions(model: type[BaseModel]) -> dict[str, str]:
    """Return the attribute docstring of each field of `model` that has one, inherited fields included."""
    descriptions = {}
    for base in reversed(model.__mro__):
        if base.__module__.startswith("floodfan."):
            for statement, following in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
                match statement, following:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        descriptions[name] = text
    return descriptions


def format_limits(metadata: Iterable[Any]) -> str:
    text = ""
    for item in metadata:
        if isinstance(item, FieldInfo):
            text += format_limits(item.metadata)
        for attribute, limit_format in LIMIT_FORMATS.items():
            if (limit := getattr(item, attribute, None)) is not None:
                text += f", {limit_format.format(f'{limit:.10g}')}"
    return text


def format_type(annotation: Any, type_argument: Any = None) -> str:
    """Return `annotation` in TOML's terms. `type_argument` replaces the type variable of a generic alias."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if isinstance(annotation, TypeVar):
        return format_type(type_argument)
    if isinstance(origin or annotation, TypeAliasType):
        return format_type((origin or annotation).__value__, *arguments)
    if origin is Annotated:
        return format_type(arguments[0], type_argument) + format_limits(arguments[1:])
    if origin is Literal:
        return join_code(map(json.dumps, arguments))
    if origin is Union:
        return " or ".join(format_type(argument) for argument in arguments if argument is not types.NoneType)
    if origin in (list, tuple):
        return "pair of numbers" if origin is tuple else f"array of ({format_type(arguments[0])})"
    if origin is dict:
        keys = format_type(arguments[0])
        return f"table of ({format_type(arguments[1], type_argument)}) by {'name' if keys == 'string' else keys}"
    return "table" if issubclass(annotation, BaseModel) else TYPE_NAMES[annotation]


def render_model(model: type[BaseModel], excluded_model: type[BaseModel] | None = None) -> str:
    """Return the table of the keys of `model`, without those of `excluded_model`."""
    if not model.__pydantic_fields_complete__:
        model.model_rebuild()
    rows = []
    for name, field in model.model_fields.items():
        if excluded_model and name in excluded_model.model_fields:
            continue
        default = "required"
        if not field.is_required():
            value = field.get_default(call_default_factory=True)
            default = "" if isinstance(value, BaseModel) or value in (None, "", [], {}) else f"`{json.dumps(value)}`"
        type_text = re.sub(r"\((\w+)\)", r"\1s", format_type(field.annotation)) + format_limits(field.metadata)
        rows.append((f"`{field.alias or name}`", type_text, default, read_field_descriptions(model).get(name, "")))
    return render_table(("Key", "Type", "Default", "Description"), rows)


def render_parameters(parameters: dict[str, Any], *, has_prior: bool = True) -> str:
    rows = []
    for name, parameter in parameters.items():
        aliases = [alias for alias, symbol in settings.ALIASES.items() if symbol == name]
        prior = f"{parameter.prior.low:g} to {parameter.prior.high:g}", parameter.prior.scale.value
        description = name, ", ".join(aliases), parameter.meaning, parameter.unit, parameter.bounds
        rows.append((*description, *(prior if has_prior else ("", ""))))
    return render_table(("Name", "Alias", "Meaning", "Unit", "Bounds", "Prior", "Uniform in"), rows)


def render_headers() -> str:
    headers_by_kind = defaultdict(list)
    for header in EXAMPLE_HEADERS.split(","):
        headers_by_kind[labels.parse_header(header).kind].append(header)
    rows = [(f"`{CANONICAL_NAMES.get(kind, kind)}`", ", ".join(headers)) for kind, headers in headers_by_kind.items()]
    return render_table(("Read as", "Example headers"), rows)


def render_units() -> str:
    rows = [
        ("Depth or level", join_code(units._LENGTHS_M)),
        ("Volume", join_code(units._VOLUMES_M3)),
        ("Rate", f"a depth or a volume per {join_code(units._DURATIONS_S)}"),
        ("Temperature", join_code(unit.upper() for unit in units._TEMPERATURE_UNITS)),
    ]
    return render_table(("Quantity", "Units"), rows)


def render_formats() -> str:
    rows = [
        ("Scheme", SCHEME_CONTAINER.format),
        ("River system", SYSTEM_CONTAINER.format),
        ("Level rules", RULES_CONTAINER.format),
        ("Archive", ARCHIVE_FORMAT),
        ("Simulation state", STATE_FORMAT),
        ("Workspace", WORKSPACE_FORMAT),
        ("Forecast model (`model_version`)", FORECAST_MODEL_VERSION),
    ]
    return render_table(("Stored item", "Current version"), rows)


RENDERERS: dict[str, Callable[[], str]] = {
    "commands": render_commands,
    "functions": render_functions,
    "classes": render_classes,
    "routes": render_routes,
    "headers": render_headers,
    "units": render_units,
    "formats": render_formats,
    "xinanjiang_parameters": partial(render_parameters, XINANJIANG_PARAMETERS),
    "extension_parameters": partial(render_parameters, EXTENSION_PARAMETERS, has_prior=False),
    "snow_parameters": partial(render_parameters, SNOW_PARAMETERS),
    "reach_parameters": partial(render_parameters, REACH_PARAMETERS, has_prior=False),
    "basin": partial(render_model, basin_config.BasinConfig, basin_config.TableLayout),
    "layout": partial(render_model, basin_config.TableLayout),
    "subbasin": partial(render_model, basin_config.SubbasinConfig),
    "rating": partial(render_model, basin_config.RatingCurve),
    "database": partial(render_model, basin_config.DatabaseConfig),
    "settings": partial(render_model, settings.Settings),
    "attributes": partial(render_model, settings.Attributes),
    "flood_mark": partial(render_model, settings.FloodMark),
    "sampler": partial(render_model, settings.SamplerSettings),
    "tolerances": partial(render_model, Tolerances),
    "reservoir": partial(render_model, reservoir.ReservoirConfig),
    "curve": partial(render_model, reservoir.StorageCurve),
    "outlet": partial(render_model, reservoir.Outlet),
    "season": partial(render_model, reservoir.Season),
    "operating_rule": partial(render_model, reservoir.OperatingRule),
    "planning": partial(render_model, PlanningSettings),
    "system": partial(render_model, river_system._SystemFile),
    "station": partial(render_model, river_system._StationEntry),
    "reach": partial(render_model, river_system._ReachEntry),
    "workspace": partial(render_model, WorkspaceSettings),
}


def render_page(text: str) -> str:
    """Return `text` with the current content in each of its generated regions."""
    floodfan.use_language("en")
    return REGION_PATTERN.sub(lambda match: f"{match[1]}\n{RENDERERS[match[2]]()}\n\n{match[3]}", text)


if __name__ == "__main__":
    for page_path in sorted(REFERENCE_DIRECTORY.glob("*.md")):
        page_path.write_text(render_page(page_path.read_text("utf-8")), "utf-8", newline="\n")
