"""The rows as a Markdown table, and as a plot of mAP against time."""

from collections import defaultdict
from statistics import mean, median

from matplotlib.figure import Figure

from benchmarks.accuracy.table import EXPERIMENTS, RUNS

PLOTTED_DATASETS = ("vhr10", "aquarium", "facemask", "visdrone")


def print_report(rows, plot_path):
    groups = defaultdict(list)
    for run in RUNS:
        if run.name in rows:
            groups[run.dataset, run.side, run.epochs].append(rows[run.name])
    time_ratios = {
        key: compute_time_ratio(group, groups.get((key[0], "stock", EXPERIMENTS[key[0]].stock_epochs), []))
        for key, group in groups.items()
    }
    print("| Dataset | Trainer | Epochs | Seeds | Time | mAP50-95 | Small | Large |\n|---|---|---|---|---|---|---|---|")
    for key, group in groups.items():
        metrics = (format_mean_and_spread([row["test"][name] for row in group]) for name in ("map", "small", "large"))
        cells = [*key, len(group), f"{time_ratios[key]:.2f}" if time_ratios[key] else "", *metrics]
        print(f"| {' | '.join(map(str, cells))} |")
    for name, row in sorted(rows.items()):
        if counts := row["test"].get("false_positives"):
            print(f"{name}: false positives on empty images, by recall: {counts}")
    print(f"\n{len(RUNS) - sum(map(len, groups.values()))} of {len(RUNS)} runs have no row yet.")
    draw_figure(groups, time_ratios).savefig(plot_path)


def compute_time_ratio(group, baseline):
    """Return the ratio of the median times over the days on which both ran, since shared machines vary, or None."""
    dates = {row["date"] for row in group} & {row["date"] for row in baseline}
    times = [[get_seconds(row) for row in rows if row["date"] in dates] for rows in (group, baseline)]
    return median(times[0]) / median(times[1]) if dates else None


def get_seconds(row):
    """On one core, use processor time, which excludes the time that other processes took."""
    return row["cpu_seconds" if row["cores"] == 1 and row["device"] == "cpu" else "seconds"]


def format_mean_and_spread(values):
    """The spread is half the range."""
    digits = 4 if max(values) < 0.1 else 3
    return f"{mean(values):.{digits}f}" + f" ± {(max(values) - min(values)) / 2:.{digits}f}" * (len(values) > 1)


def draw_figure(groups, time_ratios):
    figure = Figure((12, 3.4), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, len(PLOTTED_DATASETS)), PLOTTED_DATASETS, strict=True):
        for key, group in groups.items():
            if key[0] == dataset and (ratio := time_ratios[key]):
                scores, is_stock = [row["test"]["map"] for row in group], key[1] == "stock"
                axes.scatter([ratio] * len(scores), scores, c="gray" if is_stock else "C0")
                label = f"{key[1]}\n{key[2]} epochs"
                axes.annotate(label, (ratio, min(scores)), (0, -28), textcoords="offset points", ha="center", size=8)
                if is_stock:
                    axes.axhline(mean(scores), color="gray", lw=0.8)
        axes.set(title=dataset, xlabel="training time, as a fraction of stock's", ylabel="mAP50-95")
        axes.set(xlim=(0, 1.15), ylim=(0, axes.get_ylim()[1] * 1.1))
    return figure
