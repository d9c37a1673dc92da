"""Thread ids made of ADK's ids, which may be any text. A stored format.

Different ids give different threads, every transport can carry the result, and a listing can tell
whose a thread is without reading it.
"""

from urllib.parse import quote, unquote

_SESSION = "adk"
_USER_STATE = "adk-user"


def session_thread(app_name: str, user_id: str, session_id: str) -> str:
    return _join(_SESSION, app_name=app_name, user_id=user_id, session_id=session_id)


def user_state_thread(app_name: str, user_id: str) -> str:
    return _join(_USER_STATE, app_name=app_name, user_id=user_id)


def session_of(thread_id: str) -> tuple[str, str, str] | None:
    """Return the app, user and session that a thread is named for, or None for any other."""
    try:
        _, app_name, user_id, session_id = map(_unescape, thread_id.split(":"))
    except ValueError:
        return None
    ids = app_name, user_id, session_id
    return ids if session_thread(*ids) == thread_id else None


def check_ids(**ids: str) -> None:
    for name, value in ids.items():
        if not isinstance(value, str):
            raise ValueError(f"{name} must be text, not {type(value).__name__}")


def _join(kind: str, **ids: str) -> str:
    check_ids(**ids)
    return ":".join([kind, *map(_escape, ids.values())])


def _escape(text: str) -> str:
    """Percent-encode with `~`, since Aether carries no `%`."""
    return quote(text, safe="@", errors="surrogatepass").replace("~", "%7E").replace("%", "~")


def _unescape(text: str) -> str:
    return unquote(text.replace("~", "%"), errors="surrogatepass")
