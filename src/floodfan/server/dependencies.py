"""What routes declare as parameters: the workspace, an identifier, and the person with the role that they require."""

from typing import Annotated, Any

from fastapi import Depends, Path, Request, Security
from fastapi.security import APIKeyCookie, APIKeyQuery, HTTPBearer

from floodfan.utils.messages import Message
from floodfan.workspace.accounts import Role, describe_role
from floodfan.workspace.accounts import User as User
from floodfan.workspace.models import PermissionDeniedError
from floodfan.workspace.store import Workspace

# These only describe, in the OpenAPI document, the credentials that AuthenticationMiddleware accepts.
_BEARER_SCHEME = HTTPBearer(scheme_name="bearer", description="An API token, or the start-up token.", auto_error=False)
_QUERY_SCHEME = APIKeyQuery(name="token", scheme_name="query", description="The start-up token.", auto_error=False)
_COOKIE_SCHEME = APIKeyCookie(
    name="floodfan_session",
    scheme_name="session",
    description="Set by POST /api/session. If the URL has a port, the name ends in _PORT.",
    auto_error=False,
)


async def get_workspace(request: Request) -> Workspace:
    workspace: Workspace = request.app.state.workspace
    return workspace


def _require_role(role: Role) -> Any:
    """Return a dependency that refuses a user without `role`. The OpenAPI document has `role` as its scope."""

    async def authorize_user(
        request: Request,
        _bearer: Annotated[object, Depends(_BEARER_SCHEME)],
        _query: Annotated[object, Depends(_QUERY_SCHEME)],
        _cookie: Annotated[object, Depends(_COOKIE_SCHEME)],
    ) -> User:
        user: User = request.state.user
        if not user.has_role(role):
            message = Message("access.forbidden", required=describe_role(role), actual=describe_role(user.role))
            raise PermissionDeniedError(message)
        return user

    return Security(authorize_user, scopes=[role])


CurrentWorkspace = Annotated[Workspace, Depends(get_workspace)]
Identifier = Annotated[int, Path(ge=1, le=2**53 - 1)]
Viewer = Annotated[User, _require_role("viewer")]
Forecaster = Annotated[User, _require_role("forecaster")]
Approver = Annotated[User, _require_role("approver")]
Administrator = Annotated[User, _require_role("administrator")]
