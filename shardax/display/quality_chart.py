"""A quality report: its figures, and which weights cause the loss."""

from collections.abc import Mapping, Sequence

from shardax.calibration.quality import Quality
from shardax.display.figure import Figure, in_units, table
from shardax.display.name_groups import folded_names, sort_key, without_indices
from shardax.display.svg import Canvas, colour

_ROW_HEIGHT = 34


def quality_chart(report: Quality) -> Figure:
    """Returns a row for each kind of weight, the costliest first, with a bar for each layer."""
    title = f"{in_units(report.nbytes)} against the dense model, on {report.tokens:,} tokens"
    figures = [
        f"Perplexity {report.perplexity:.3f}, where the dense model has {report.dense_perplexity:.3f}",
        f"KL divergence {report.kl:.4f}, and the same top token in {report.top_token_agreement:.1%} of predictions",
    ]
    total = max(sum(weight.kl for weight in report.weights.values()), 1e-30)
    shares = {path: weight.kl / total for path, weight in report.weights.items()}
    kinds = sorted(by_kind(shares).items(), key=lambda kind: -sum(kind[1].values()))

    canvas = Canvas(title)
    caption = "Share of the loss, with a bar for each layer. Each row has its own scale."
    for row, line in enumerate([*figures, caption]):
        canvas.text(0, 34 + 18 * row, line)
    rows: list[tuple[str, ...]] = []
    for name, own in kinds:
        worst = max(own, key=own.__getitem__)
        share = sum(own.values())
        top = 80 + _ROW_HEIGHT * len(rows)
        fill = colour(len(rows))
        heights = [value / max(own[worst], 1e-30) for value in own.values()]
        tips = [f"{path}: {value:.2%}, {report.weights[path].format}" for path, value in own.items()]
        canvas.rect(0, top + 27, 292 * share, 3, fill)
        bars_by_layer(canvas, top, fill, name, heights, tips, f"{share:.1%}")
        nbytes = sum(report.weights[path].nbytes for path in own)
        costliest = f"{worst}, {own[worst]:.1%}" if len(own) > 1 else ""
        rows.append((name, f"{share:.1%}", in_units(nbytes), costliest))
    text = table(title, ("weight", "share of the loss", "size", "costliest"), rows, figures).text
    return canvas.figure(84 + _ROW_HEIGHT * len(rows), text)


def by_kind(values: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Groups the values of paths that differ only in their indices, under their folded name."""
    kinds: dict[tuple[str, ...], dict[str, float]] = {}
    for path in sorted(values, key=sort_key):
        kinds.setdefault(without_indices(path), {})[path] = values[path]
    return {folded_names(own)[0]: own for own in kinds.values()}


def bars_by_layer(
    canvas: Canvas,
    top: float,
    fill: str,
    name: str,
    heights: Sequence[float],
    tips: Sequence[str],
    summary: str,
) -> None:
    """Draws a row of bars, whose `heights` are at most 1, between a name and a summary."""
    width = min(280 / len(heights), 24)
    canvas.text(292, top + 24, name[-46:], anchor="end")
    for index, (height, tip) in enumerate(zip(heights, tips, strict=True)):
        canvas.rect(300 + index * width, top + 30 * (1 - height), width, 30 * height, fill, tip=tip)
    canvas.text(588, top + 24, summary)
