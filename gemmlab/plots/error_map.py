"""A picture of where an output is wrong."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gemmlab.plots import style

_MOST_CELLS = 400  # along a side; a larger output shows the worst of each cell


def error_map(errors: np.ndarray) -> Figure:
    """`errors` is (rows, columns), signed, over what a correct kernel may have. NaN is black."""
    rows, columns = errors.shape
    for axis, count in enumerate(errors.shape):
        starts = np.arange(0, count, -(-count // _MOST_CELLS))
        low, high = (f.reduceat(errors, starts, axis) for f in (np.minimum, np.maximum))
        errors = np.where(-low > high, low, high)
    largest = max(float(np.abs(errors[np.isfinite(errors)]).max(initial=0)), 10)
    with style.styled():
        figure, (ax,) = style.panels(1, 3.0, 1)
        image = ax.imshow(
            errors,
            cmap=colormaps["RdBu_r"].with_extremes(bad="black"),
            norm=SymLogNorm(1, vmin=-largest, vmax=largest),
            extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        ax.set(xlabel="column", ylabel="row")
        ax.grid(visible=False)
        for axis_of_plot in (ax.xaxis, ax.yaxis):
            axis_of_plot.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.colorbar(image, label="error over the most allowed; black: not finite")
    return figure
