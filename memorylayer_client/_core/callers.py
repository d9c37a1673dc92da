"""What `identity.py` has found out about a transport, so that the server is not asked again."""

import contextlib
import weakref

import attrs


@attrs.define(eq=False)
class IdentityFindings:
    """What all the clients of one transport know about whom the server sees behind it."""

    has_user: dict[bool, bool] = attrs.Factory(dict)
    """Whether the server sees a user, for requests with an authority (True) and without."""
    passes_authority: bool = False
    """Whether a request with an authority has been shown a thread that its subject owns."""
    appends: int = 0
    """How many appends have been sent with an authority. Each may have created a thread."""
    appends_at_last_check: int | None = None

    @property
    def needs_owner_check(self) -> bool:
        return not self.passes_authority and self.appends_at_last_check != self.appends


_by_transport: dict[int, IdentityFindings] = {}


def _findings_for(transport: object) -> IdentityFindings:
    if (found := _by_transport.get(id(transport))) is None:
        found = IdentityFindings()
        # A transport with `__slots__` takes no weak reference, so each client asks for itself.
        with contextlib.suppress(TypeError):
            weakref.finalize(transport, _by_transport.pop, id(transport), None)
            _by_transport[id(transport)] = found
    return found


class Caller:
    """What a client and its copies know about who is calling."""

    def __init__(self, transport: object) -> None:
        self.findings = _findings_for(transport)
        self.user_id: str | None = None
        """The user that a proxy makes of a request with no authority, once that is known."""
