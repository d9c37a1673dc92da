"""What the command line tells each benchmark."""

from typing import NamedTuple


class Options(NamedTuple):
    server_python: str | None
    scale: float

    def scaled(self, amount: int) -> int:
        """Return how many rounds or seconds to run, where a full run has `amount`."""
        return max(round(amount * self.scale), 1)
