from .._messages.message import *  # noqa: F403
