"""Errors as responses: JSON under /api, and elsewhere a page. Both are in the request's language."""

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from floodfan.server.pages import render_page
from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message, has_translation
from floodfan.workspace.models import ConflictError, NotFoundError, PermissionDeniedError

_STATUSES = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    PermissionDeniedError: HTTPStatus.FORBIDDEN,
}
_MAX_FIELD_LENGTH = 100


class ErrorBody(BaseModel):
    code: str  # identifies the error in every language
    message: str
    field: str | None = None  # of the request, such as rain.0.total_mm


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody, "description": "A refused request"}}


class RequestError(HTTPException):
    """A refusal with its own status. FastAPI passes an HTTPException on, even one raised while it reads a body."""

    def __init__(self, status: int, message: Message, headers: dict[str, str] | None = None) -> None:
        super().__init__(status, headers=headers)
        self.message = message


def build_error_response(
    request: Request, status: int, message: Message, *, field: str | None = None, headers: Any = None
) -> Response:
    if request.scope["path"].startswith("/api/"):
        return JSONResponse(
            ErrorBody(code=message.code, message=str(message), field=field).model_dump(), status, headers
        )
    response = render_page(request, "error.html", status=status, error=message)
    response.status_code = status
    response.headers.update(headers or {})
    return response


def add_error_handlers(app: FastAPI) -> None:
    for error_type in InputError, RequestValidationError, HTTPException:
        app.add_exception_handler(error_type, handle_error)


def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return build_error_response(request, error.status_code, error.message, headers=error.headers)
    if isinstance(error, InputError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 422)
        return build_error_response(request, status, request.app.state.workspace.hide_directory(error.message))
    if isinstance(error, RequestValidationError):
        # A union reports each of its alternatives. The deepest is the one that the request meant.
        problem = max(error.errors(), key=lambda problem: (problem["type"] != "literal_error", len(problem["loc"])))
        field = ".".join(str(key) for key in problem["loc"][1:] if isinstance(key, int) or _is_field_name(key))
        field = field[:_MAX_FIELD_LENGTH]
        return build_error_response(request, 422, _describe_problem(problem, field), field=field or None)
    if isinstance(error, HTTPException):
        code = f"console.status_{error.status_code}"
        message = Message(code if has_translation(code) else "console.status_400")
        return build_error_response(request, error.status_code, message, headers=error.headers)
    return build_error_response(request, 500, Message("workspace.unexpected_error", name=type(error).__name__))


def _is_field_name(key: str) -> bool:
    """The location of an error also has the names of a union's types."""
    return key.isascii() and key.isidentifier() and key.islower()


def _describe_problem(problem: Any, field: str) -> Message:
    context = problem.get("ctx", {})
    if isinstance(cause := context.get("error"), InputError):
        return cause.message
    code = f"console.invalid_{problem['type']}"
    limit = next((value for value in context.values() if isinstance(value, int | float)), 0)
    if problem["type"] == "string_too_short" and limit == 1:
        code = "console.invalid_missing"
    return Message(code if has_translation(code) else "console.invalid_value", field=field or "–", limit=limit)
