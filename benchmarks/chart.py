"""The bar chart in the docs."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

_BARS = {
    "official": ("Official SDK", "#adb5bd"),
    "httpx": ("Ours, HttpTransport", "#748ffc"),
    "aiohttp": ("Ours, AiohttpTransport", "#3b5bdb"),
    "floor": ("Bare httpx and json", "#dee2e6"),
}
_GROUP_HEIGHT = 29 + 19 * len(_BARS)


def draw(results: Mapping[str, Mapping[str, float]]) -> str:
    """Return an SVG with one group of bars for each kind of work, scaled to its longest."""
    height = 50 + _GROUP_HEIGHT * len(results)
    shapes = [
        f'<rect width="700" height="{height}" fill="white"/>',
        '<text x="16" y="26" font-weight="bold">Client CPU time (less is better)</text>',
    ]
    for group, (label, times) in enumerate(results.items()):
        top = 54 + _GROUP_HEIGHT * group
        shapes.append(f'<text x="16" y="{top}" font-weight="bold">{escape(label)}</text>')
        for row, (name, (title, colour)) in enumerate(_BARS.items()):
            y, width = top + 8 + 19 * row, 430 * times[name] / max(times.values())
            figure = f"{times[name]:.0f}" if times[name] >= 100 else f"{times[name]:.3g}"
            shapes += [
                f'<text x="16" y="{y + 12}">{title}</text>',
                f'<rect x="175" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{181 + width:.0f}" y="{y + 12}">{figure} ms</text>',
            ]
    size = f'width="700" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
