from .._messages.parts import *  # noqa: F403
