"""Learning curves, and F against the threshold."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from seld_trainer.report.pictures import apply_style
from seld_trainer.report.thresholds import THRESHOLDS, ThresholdCurve


@apply_style
def plot_learning_curves(logs: Mapping[str, list[dict[str, Any]]]) -> Figure:
    """`logs` has each run's rows, with "step" and any of "loss", "F" and "SELD"."""
    figure = Figure((11, 3), layout="constrained")
    titles = {"loss": "training loss", "F": "validation F", "SELD": "validation SELD"}
    for axes, (key, title) in zip(figure.subplots(1, 3, sharex=True), titles.items(), strict=True):
        series = [{row["step"]: row[key] for row in rows if row.get(key) is not None} for rows in logs.values()]
        lines = [axes.plot([*points], [*points.values()], ".-" if len(points) < 30 else "-")[0] for points in series]
        axes.set(title=title, xlabel="step")
    figure.legend(lines, list(logs), loc="outside lower center", ncols=4, frameon=False)
    return figure


@apply_style
def plot_threshold_curve(curve: ThresholdCurve) -> Figure:
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    classes = axes.plot(THRESHOLDS, curve.f_scores, color="0.8", linewidth=0.8)
    mean = axes.plot(THRESHOLDS, curve.f_scores.mean(1), ".-", linewidth=2)
    used = [axes.axvline(threshold, color="C1", linestyle="--", linewidth=1) for threshold in curve.used_thresholds]
    axes.set(xlabel="threshold", ylabel="F", xlim=(0, 1), ylim=(0, 1.02))
    labels = ["mean over classes", "each class", "threshold in use"]
    figure.legend([mean[0], classes[0], used[0]], labels, loc="outside right upper", frameon=False)
    return figure
