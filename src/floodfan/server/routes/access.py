"""The routes of sign-in, accounts and API tokens."""

from http import HTTPStatus
from typing import Literal

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from floodfan.server.authentication import get_cookie_name, set_session_cookie
from floodfan.server.dependencies import Administrator, CurrentWorkspace, Identifier, Viewer
from floodfan.server.errors import RequestError
from floodfan.server.pages import render_page
from floodfan.server.request_limits import get_client_address
from floodfan.workspace import accounts, credentials
from floodfan.workspace.accounts import Account, AccountUpdate, NewAccount, Role
from floodfan.workspace.credentials import ApiToken, CreatedApiToken, NewApiToken, PasswordChange, SignIn
from floodfan.workspace.models import Model

api = APIRouter(tags=["access"])
pages = APIRouter()

# Sign-ins queue here, so that a flood of them occupies none of the threads that serve pages.
_SIGN_IN_LIMITER = CapacityLimiter(accounts.MAX_CONCURRENT_HASH_COUNT)
_PASSWORD_LENGTHS = accounts.MIN_PASSWORD_LENGTH, accounts.MAX_PASSWORD_LENGTH


class Health(Model):
    status: Literal["ok"]


class Identity(Model):
    name: str
    role: Role
    has_account: bool


@api.get("/health")
async def get_health() -> Health:
    """Confirm that the server answers. It needs no credentials, and says nothing of the forecasts."""
    return Health(status="ok")


@api.post("/session", status_code=HTTPStatus.NO_CONTENT)
async def sign_in(request: Request, response: Response, workspace: CurrentWorkspace, body: SignIn) -> None:
    """Sign in with an account's name and password, and receive a session cookie."""
    request.app.state.rate_limiter.count_password_attempt(request, body.name)
    address = get_client_address(request)
    try:
        secret = await to_thread.run_sync(credentials.sign_in, workspace, body, address, limiter=_SIGN_IN_LIMITER)
    except credentials.AuthenticationError as error:
        raise RequestError(HTTPStatus.UNAUTHORIZED, error.message) from None
    request.app.state.rate_limiter.reset_password_attempts(request, body.name)
    set_session_cookie(request, response, secret)


@api.delete("/session", status_code=HTTPStatus.NO_CONTENT)
def sign_out(request: Request, response: Response, workspace: CurrentWorkspace, user: Viewer) -> None:
    """End the session of the request's cookie."""
    credentials.end_session(workspace, user.name, request.cookies.get(get_cookie_name(request), ""))
    response.delete_cookie(get_cookie_name(request))


@api.get("/account")
async def get_identity(user: Viewer) -> Identity:
    """Return the name and the role that the request's credentials have."""
    return Identity(name=user.name, role=user.role, has_account=user.has_account)


@api.put("/account/password", status_code=HTTPStatus.NO_CONTENT)
def change_password(
    request: Request, response: Response, workspace: CurrentWorkspace, user: Viewer, body: PasswordChange
) -> None:
    """Change your own password. Your other sessions end."""
    request.app.state.rate_limiter.count_password_attempt(request, user.name)
    set_session_cookie(request, response, credentials.change_password(workspace, user, body))


@api.delete("/account/sessions", status_code=HTTPStatus.NO_CONTENT)
def end_own_sessions(workspace: CurrentWorkspace, user: Viewer) -> None:
    """End all of your own sessions. An API token has none."""
    if user.account_id or not user.has_account:
        credentials.end_all_sessions(workspace, user.name, user.account_id)


@api.get("/accounts")
def list_accounts(workspace: CurrentWorkspace, user: Administrator) -> list[Account]:
    """List the accounts, the disabled ones last."""
    return accounts.list_accounts(workspace)


@api.post("/accounts", status_code=HTTPStatus.CREATED)
def create_account(workspace: CurrentWorkspace, user: Administrator, body: NewAccount) -> Account:
    """Create an account. The first must be an administrator, and from then on the start-up token is refused."""
    return accounts.create_account(workspace, user.name, body)


@api.patch("/accounts/{account_id}")
def update_account(
    workspace: CurrentWorkspace, user: Administrator, account_id: Identifier, body: AccountUpdate
) -> Account:
    """Change an account's role or password, or disable or enable it. The change applies to its next request."""
    return accounts.update_account(workspace, user.name, account_id, body)


@api.delete("/accounts/{account_id}/sessions", status_code=HTTPStatus.NO_CONTENT)
def end_account_sessions(workspace: CurrentWorkspace, user: Administrator, account_id: Identifier) -> None:
    """End all sessions of an account."""
    credentials.end_all_sessions(workspace, user.name, account_id)


@api.get("/tokens")
def list_api_tokens(workspace: CurrentWorkspace, user: Administrator) -> list[ApiToken]:
    """List the API tokens that are not revoked, without their secrets."""
    return credentials.list_api_tokens(workspace)


@api.post("/tokens", status_code=HTTPStatus.CREATED)
def create_api_token(workspace: CurrentWorkspace, user: Administrator, body: NewApiToken) -> CreatedApiToken:
    """Create an API token for a program. Only this response has its secret."""
    return credentials.create_api_token(workspace, user.name, body)


@api.delete("/tokens/{token_id}", status_code=HTTPStatus.NO_CONTENT)
def revoke_api_token(workspace: CurrentWorkspace, user: Administrator, token_id: Identifier) -> None:
    """Revoke an API token."""
    credentials.revoke_api_token(workspace, user.name, token_id)


@pages.get("/account")
def show_own_account(request: Request, user: Viewer) -> HTMLResponse:
    return render_page(request, "account.html", password_lengths=_PASSWORD_LENGTHS)


@pages.get("/accounts")
def show_accounts(request: Request, workspace: CurrentWorkspace, user: Administrator) -> HTMLResponse:
    return render_page(
        request,
        "accounts.html",
        accounts=accounts.list_accounts(workspace),
        tokens=credentials.list_api_tokens(workspace),
        roles=accounts.ROLES,
        password_lengths=_PASSWORD_LENGTHS,
    )
