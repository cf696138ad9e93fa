"""Who signs a bulletin or a handover: the holder of an account, or a person who typed a name."""

from floodfan.utils.errors import InputError
from floodfan.utils.messages import Message
from floodfan.workspace.accounts import compute_name_key
from floodfan.workspace.models import Model


class Signer(Model):
    account: str  # without `is_authenticated`, a credential that several people share
    is_authenticated: bool = True
    typed_name: str | None = None  # applies only without `is_authenticated`

    @property
    def name(self) -> str | None:
        return self.account if self.is_authenticated else self.typed_name

    @property
    def actor(self) -> str:
        """For the audit log, in which a typed name must not pass for an account."""
        return self.account if self.is_authenticated or not self.typed_name else f"{self.typed_name} ({self.account})"

    def require_name(self) -> str:
        if not self.name or not compute_name_key(self.name):
            raise InputError(Message("issuing.name_required"))
        return self.name

    def has_same_name(self, other: Signer) -> bool:
        """Compare the names as those of accounts are compared: by their letters and digits alone."""
        return compute_name_key(self.name or "") == compute_name_key(other.name or "")
