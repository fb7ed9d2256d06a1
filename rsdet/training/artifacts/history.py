"""A run's losses over time, as a file of figures and as curves."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from rsdet.support.files import PREVIEW_MARK, staged

_NOT_LOSSES = ("step", "seconds", "learning_rate", "data_wait_share")


class History:
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._rate, self._waited_s, self._took_s = 0.0, 0.0, 0.0

    def add(self, losses: dict[str, float], rate: float, waited_s: float, took_s: float) -> None:
        for name, loss in losses.items():
            self._losses[name].append(loss)
        self._rate, self._waited_s, self._took_s = rate, self._waited_s + waited_s, self._took_s + took_s

    def close_row(self, step: int, elapsed_s: float) -> None:
        """Sums up the steps since the last row."""
        if not self._took_s:
            return
        means = {name: round(fmean(values), 4) for name, values in self._losses.items()}
        timing = {"seconds": round(elapsed_s, 1), "data_wait_share": round(self._waited_s / self._took_s, 4)}
        self.rows.append(
            {"step": step, "loss": round(sum(means.values()), 4), **means, "learning_rate": self._rate} | timing
        )
        self._losses.clear()
        self._waited_s = self._took_s = 0.0

    def write(self, figures: Path, curves: Path) -> None:
        from matplotlib.figure import Figure  # slow to import

        with staged(figures) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        figure = Figure((8, 6))
        losses, rate = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        names = dict.fromkeys(name for row in self.rows for name in row if name not in _NOT_LOSSES)
        for axes, name in (*((losses, name) for name in names), (rate, "learning_rate")):
            rows = [row for row in self.rows if row.get(name)]
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], label=name.replace("_", " "))
        losses.set(yscale="log", ylabel="training loss")
        rate.set(xlabel="step", ylabel="learning rate")
        if names:
            losses.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
        with staged(curves) as draft:
            figure.savefig(draft, metadata={"Software": PREVIEW_MARK})
