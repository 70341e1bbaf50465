"""The picture of a run's losses."""

from pathlib import Path

from matplotlib.figure import Figure

from nextok.training.neural.record import Record


def draw_curve(record: Record, path: Path) -> None:
    figure = Figure((7, 4), dpi=110)
    figure.subplots_adjust(0.1, 0.13, 0.97, 0.95)
    axes = figure.subplots()
    for key, label, style in ("loss", "training", "-"), ("valid_loss", "held out", "o-"):
        points = [(line["step"], line[key]) for line in record.metrics if key in line]
        if points:
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=4)
    if record.best_step is not None and record.best_loss is not None:
        label = f"kept: {record.best_loss:.3f}"
        axes.plot(record.best_step, record.best_loss, "k*", label=label, markersize=11)
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path)
