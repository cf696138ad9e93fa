"""Generated requests for every operation, against the OpenAPI document."""

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
EXAMPLE_COUNT = 8  # for each operation, both valid and invalid
# It would create an administrator, which invalidates the token of all later requests.
LAST_OPERATION = "POST /api/accounts"


def convert_numbers(part):
    if isinstance(part, tuple):
        return tuple(map(convert_numbers, part))
    return str(part) if isinstance(part, int | float) else part


def test_no_request_gives_a_server_error_or_an_undocumented_response(client):
    schema = schemathesis.openapi.from_dict(client.get("/api/openapi.json").json())
    operations = sorted(
        (result.ok() for result in schema.get_all_operations()), key=lambda operation: operation.label == LAST_OPERATION
    )
    successful_labels = set()

    def send_request(case):
        # Generated identifiers rarely name anything, so those in range are folded onto the ones that exist.
        for name, value in (case.path_parameters or {}).items():
            if isinstance(value, int) and value > 0:
                case.path_parameters[name] = 1 + value % 2
        arguments = case.as_transport_kwargs(base_url="http://127.0.0.1")
        if isinstance(arguments.get("data"), bytes | str):
            arguments["content"] = arguments.pop("data")
        if files := arguments.get("files"):  # httpx cannot send a number as the content of a part
            arguments["files"] = [(name, convert_numbers(part)) for name, part in files]
        arguments["headers"].pop("Authorization", None)
        del arguments["cookies"]
        response = client.request(**arguments)
        response.request.read()
        case.validate_response(schemathesis.Response.from_any(response), checks=CHECKS)
        if response.is_success:
            successful_labels.add(case.operation.label)

    for operation in operations:
        strategy = operation.as_strategy() | operation.as_strategy(schemathesis.GenerationMode.NEGATIVE)
        configure = settings(
            max_examples=EXAMPLE_COUNT, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
        )
        configure(given(strategy)(send_request))()
    assert len(successful_labels) > len(operations) / 4
