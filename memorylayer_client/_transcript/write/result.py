"""What a write returns to its caller."""

import attrs


@attrs.frozen
class SaveResult:
    """What a save did, as message ids in transcript order."""

    appended: tuple[str, ...] = ()
    """Added by this call. Of writers who race with one message, several may list it."""
    changed: tuple[str, ...] = ()
    """In the thread in another form, which stays, as no update was asked for."""
    updated: tuple[str, ...] = ()
    """Given new content or `meta` by this call, in their old places."""
    misplaced: tuple[str, ...] = ()
    """Stored, but after a message that they precede in your list.

    A system prompt that you put in front of a stored history goes to the end of the thread.
    """
    # It is left out of `==`, so that two saves that stored the same compare equal.
    replaced: tuple[str, ...] = attrs.field(default=(), eq=False)
    """Not stored, because they were in the thread and have been removed or replaced."""
