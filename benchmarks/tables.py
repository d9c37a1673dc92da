"""Printing results as the Markdown tables of docs/performance.md."""

from collections.abc import Iterable, Sequence


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def beside(value: float, baseline: float) -> str:
    """Return the figure, followed by what multiple of the baseline it is."""
    return f"{figure(value)} ({value / baseline:.2f}x)"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column names the row, and the others hold figures."""
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---|" + "---:|" * (len(header) - 1))
    print(*lines, "", sep="\n", flush=True)
