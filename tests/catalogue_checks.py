"""The message catalogues set against each other and against the source."""

import ast
import re
from string import Formatter

from babel.messages.pofile import read_po
from jinja2 import Environment, nodes

from floodfan.utils.messages import LANGUAGES, LOCALE_DIRECTORY

SOURCE_DIRECTORY = LOCALE_DIRECTORY.parent
# Units and dates that each language counts or orders in its own way.
CODES_WITH_OWN_PLACEHOLDERS = {
    "utils.first_days",
    "utils.volume",
    "utils.large_volume",
    "level_rules.volume",
    "level_rules.large_volume",
}


def list_domains():
    return sorted({path.stem for path in LOCALE_DIRECTORY.rglob("*.po")})


def read_catalogue(domain, language):
    """Return the forms of each message, by code."""
    with (LOCALE_DIRECTORY / language / "LC_MESSAGES" / f"{domain}.po").open("rb") as file:
        messages = [message for message in read_po(file) if message.id]
    return {
        message.id[0] if message.pluralizable else message.id: message.string
        if message.pluralizable
        else (message.string,)
        for message in messages
    }


def list_placeholders(forms):
    return {
        re.match(r"\w*", field)[0] for form in forms for _, field, _, _ in Formatter().parse(form) if field is not None
    }


def find_uses():
    """Return every call that builds a message, as (location, code, parameter names or None), and all other literals."""
    calls, literals = [], set()
    for path in SOURCE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                literals.add(node.value)
            is_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("Message", "cls")
            if is_call and node.args and isinstance(getattr(node.args[0], "value", None), str):
                names = {keyword.arg for keyword in node.keywords}
                calls.append((f"{path.name}:{node.lineno}", node.args[0].value, None if None in names else names))
    for path in SOURCE_DIRECTORY.rglob("*.html"):
        template = Environment().parse(path.read_text("utf-8"))
        literals |= {node.value for node in template.find_all(nodes.Const) if isinstance(node.value, str)}
        for node in template.find_all(nodes.Call):
            if getattr(node.node, "name", "") == "message" and isinstance(node.args[0], nodes.Const):
                names = None if node.dyn_kwargs else {keyword.key for keyword in node.kwargs}
                calls.append((f"{path.name}:{node.lineno}", node.args[0].value, names))
    return calls, literals


def find_catalogue_errors(domain, calls, literals):
    catalogues = {language: read_catalogue(domain, language) for language in LANGUAGES}
    used_codes = {code for _, code, _ in calls if code.startswith(f"{domain}.")}
    prefixes = tuple(text for text in literals if text.startswith(f"{domain}.") and text.endswith(("_", ".")))
    for code in sorted(used_codes.union(*catalogues.values())):
        forms = [catalogue.get(code, ("",)) for catalogue in catalogues.values()]
        if not all(map(all, forms)):
            yield f"{code}: a translation is missing"
            continue
        placeholders = list(map(list_placeholders, forms))
        if placeholders[0] != placeholders[1] and code not in CODES_WITH_OWN_PLACEHOLDERS:
            yield f"{code}: the languages have different placeholders, {placeholders}"
        if code not in literals and not code.startswith(prefixes):
            yield f"{code}: not used"
        for location, called_code, names in calls:
            if called_code == code and names is not None and (missing := set().union(*placeholders) - names):
                yield f"{code}: {location} does not pass {sorted(missing)}"
