"""A small SVG canvas. Text takes the page's colour, and the fills are mid-tones, so any theme can show it."""

from collections.abc import Sequence

from shardax.display.figure import Figure, escaped
from shardax.text import printable

WIDTH = 680
GREY = "#8a8f98"
ALARM = "#f0303c"
_COLOURS = ("#4c9be8", "#f0973a", "#4fb872", "#e56a76", "#a584e0", "#d3b53d", "#43bcc2", "#d783bd")
_ON_FILL = "#10141a"


def colour(index: int) -> str:
    """Returns the fill of the `index`th series."""
    return _COLOURS[index % len(_COLOURS)]


class Canvas:
    """Shapes under a title, in a picture `WIDTH` wide."""

    def __init__(self, title: str) -> None:
        self.title = printable(title)
        self._shapes: list[str] = []
        self.text(0, 14, title if len(title) < 100 else title[:97] + "...", bold=True)

    def rect(
        self, x: float, y: float, width: float, height: float, fill: str, label: str = "", tip: str = ""
    ) -> None:
        """Draws a filled rectangle, with its label if that fits."""
        inset = 0.5 if min(width, height) > 3 else 0
        size = f'width="{max(width - 2 * inset, 0.5):.1f}" height="{max(height - 2 * inset, 0.5):.1f}"'
        title = f"<title>{escaped(tip)}</title>" if tip else ""
        self._shapes.append(
            f'<rect x="{x + inset:.1f}" y="{y + inset:.1f}" {size} fill="{fill}">{title}</rect>'
        )
        if label and height >= 13 and width >= 6.6 * len(label) + 4:
            self.text(x + width / 2, y + height / 2 + 4, label, anchor="middle", fill=_ON_FILL)

    def outline(self, x: float, y: float, width: float, height: float) -> None:
        """Draws a dashed rectangle, which stands for padding."""
        size = f'width="{max(width - 2, 1):.1f}" height="{height - 2:.1f}"'
        stroke = f'fill="none" stroke="{GREY}" stroke-dasharray="3 2"'
        self._shapes.append(f'<rect x="{x + 1:.1f}" y="{y + 1:.1f}" {size} {stroke}/>')

    def band(
        self, left: float, top: float, right: float, right_top: float, height: float, fill: str, tip: str
    ) -> None:
        """Draws a ribbon of constant `height` from one side to the other."""
        middle = (left + right) / 2
        low = top + height
        right_low = right_top + height
        path = (
            f"M{left} {top:.1f}C{middle} {top:.1f} {middle} {right_top:.1f} {right} {right_top:.1f}V{right_low:.1f}"
            f"C{middle} {right_low:.1f} {middle} {low:.1f} {left} {low:.1f}Z"
        )
        self._shapes.append(
            f'<path d="{path}" fill="{fill}" opacity=".55"><title>{escaped(tip)}</title></path>'
        )

    def line(
        self, points: Sequence[tuple[float, float]], stroke: str, width: float = 1, tip: str = ""
    ) -> None:
        """Draws straight segments through `points`. A single point shows as a dot."""
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in [*points, points[-1]])
        style = f'fill="none" stroke="{stroke}" stroke-width="{width}" stroke-linecap="round"'
        title = f"<title>{escaped(tip)}</title>" if tip else ""
        self._shapes.append(f'<polyline points="{path}" {style}>{title}</polyline>')

    def image(self, x: float, y: float, width: float, height: float, url: str) -> None:
        """Draws a bitmap that is stretched without smoothing."""
        place = (
            f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" preserveAspectRatio="none"'
        )
        self._shapes.append(f'<image {place} style="image-rendering:pixelated" href="{url}"/>')

    def text(
        self,
        x: float,
        y: float,
        text: object,
        anchor: str = "start",
        fill: str = "currentColor",
        bold: bool = False,
    ) -> None:
        """Draws text whose baseline starts at, is centred on or ends at the point, as `anchor` says."""
        weight = ' font-weight="600"' if bold else ""
        self._shapes.append(
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{fill}"{weight}>{escaped(text)}</text>'
        )

    def figure(self, height: float, text: str) -> Figure:
        """Returns the finished picture, with `text` as its form for a terminal."""
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0f}" width="{WIDTH}" role="img" '
            f'aria-label="{escaped(self.title)}" font-family="system-ui,sans-serif" font-size="12" '
            'style="max-width:100%">'
        )
        return Figure(text, head + "".join(self._shapes) + "</svg>")
