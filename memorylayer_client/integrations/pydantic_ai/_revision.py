"""A revision that also says what history its holder has. This is a stored format.

Frontends change a thread without a commit, so a record's revision alone cannot tell a save that its
messages are out of date. The revision is the one value that stays with a conversation through runs
and serialisation, so it carries a digest of the history too: `<revision>~history-<digest>`.
"""

_SEPARATOR = "~history-"


class RecordRevision(str):
    """Equal to the same revision with any digest, so a frontend's change fails no plain append."""

    __slots__ = ()

    @property
    def history(self) -> str | None:
        """The digest, which is missing from a revision that release 0.2 made."""
        _, found, history = self.rpartition(_SEPARATOR)
        return history if found else None

    def with_history(self, history: str | None) -> "RecordRevision":
        return RecordRevision(
            _bare(self) if history is None else _bare(self) + _SEPARATOR + history
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and _bare(self) == _bare(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_bare(self))


def _bare(revision: str) -> str:
    return str(revision).partition(_SEPARATOR)[0]
