"""A plot of validation accuracy against training time."""

from collections.abc import Mapping, Sequence

lazy from matplotlib.figure import Figure

from oblong.visualization.figures import ACCENT_COLOR, MUTED_COLOR, create_figure


def draw_map_curves(curves: Mapping[str, Sequence[tuple[float, float]]]) -> Figure:
    """Plot a line for each named sequence of (seconds, mAP50-95). The last one is highlighted."""
    figure = create_figure(800, 460, "constrained")
    axes = figure.subplots()
    for index, (name, points) in enumerate(curves.items(), 1):
        minutes, scores = [seconds / 60 for seconds, _ in points], [score for _, score in points]
        axes.plot(minutes, scores, marker=".", color=ACCENT_COLOR if index == len(curves) else MUTED_COLOR, label=name)
    axes.set(xlabel="minutes since the start of the training call", ylabel="mAP50-95", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure
