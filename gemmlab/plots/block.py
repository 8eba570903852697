"""A diagram of one block of a matrix unit."""

from collections.abc import Sequence
from itertools import pairwise

from matplotlib.figure import Figure
from matplotlib.text import Text

from gemmlab.plots import style


def block_diagram(length: int, before: Sequence[str], after: Sequence[str]) -> Figure:
    """`length` products pass the steps `before`, meet the accumulator, and pass those `after`."""
    products = (
        f"{length} exact products\n$a_i\\,b_i$" if length > 1 else "the exact\nproduct $a\\,b$"
    )
    labels = [products, *before, *after, "next $c$"]
    with style.styled():
        figure = style.Drawing(figsize=(style.PAGE_WIDTH, 1.05))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.55, len(labels) - 0.65), ylim=(-0.75, 1.35))
        axes.set_axis_off()

        def box(x: float, y: float, label: str, is_value: bool) -> Text:
            colour = "white" if is_value else "#e3eef6"
            frame = {"boxstyle": "round,pad=0.4", "fc": colour, "ec": style.COLOURS[0], "lw": 0.7}
            return axes.text(x, y, label, ha="center", va="center", bbox=frame, size=8.5)

        boxes = [box(x, 0, label, x in (0, len(labels) - 1)) for x, label in enumerate(labels)]
        meeting = 1 + len(before)
        accumulator = box(meeting, 1.05, "accumulator $c$", True)
        for source, target in [*pairwise(boxes), (accumulator, boxes[meeting])]:
            arrow = {
                "arrowstyle": "->", "lw": 0.7, "shrinkA": 0, "shrinkB": 0,
                "patchA": source.get_bbox_patch(), "patchB": target.get_bbox_patch(),
            }  # fmt: skip
            axes.annotate("", target.get_position(), source.get_position(), arrowprops=arrow)
    return figure
