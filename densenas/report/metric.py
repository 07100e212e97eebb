"""The metric that a page leads with, and how its figures are written."""

from dataclasses import dataclass

from densenas.report.contents import Contents
from densenas.report.materials import Materials

_IMAGE_METRICS = {"psnr": "PSNR", "ssim": "SSIM", "linf": "L∞"}


@dataclass(frozen=True)
class Metric:
    key: str
    of_images: bool
    higher_is_better: bool | None = None
    """A run does not store this, so it is unknown without the task's code."""

    @property
    def name(self) -> str:
        return _IMAGE_METRICS[self.key] if self.of_images else self.key

    @property
    def unit(self) -> str:
        return " dB" if self.of_images and self.key == "psnr" else ""

    @property
    def label(self) -> str:
        return f"{self.name} (dB)" if self.unit else self.name

    @property
    def direction(self) -> str:
        return {True: "higher is better", False: "lower is better", None: ""}[self.higher_is_better]

    def number(self, value: float) -> str:
        return f"{value:.2f}" if self.unit else f"{value:.4f}" if self.of_images else f"{value:.4g}"

    def gap(self, ours: float, theirs: float) -> str:
        """Words that a reference's name completes.

        >>> Metric("psnr", True, True).gap(30, 30.25), Metric("mse", False, False).gap(1, 3)
        ('0.25 dB worse than', '2 better than')
        >>> Metric("mse", False).gap(1, 3), Metric("psnr", True, True).gap(30, 30.001)
        ('2 lower than', 'level with')
        """
        ours, theirs = float(self.number(ours)), float(self.number(theirs))  # as they are shown
        size = f"{abs(ours - theirs):{'.2f' if self.unit else '.4g'}}"
        if ours == theirs:
            return "level with"
        if self.higher_is_better is None:
            return f"{size}{self.unit} {'higher' if ours > theirs else 'lower'} than"
        better = (ours > theirs) == self.higher_is_better
        return f"{size}{self.unit} {'better' if better else 'worse'} than"


def leading_metric(contents: Contents, materials: Materials) -> Metric:
    if contents.is_of_images:
        return Metric("psnr", of_images=True, higher_is_better=True)
    histories = [contents.search_history, *(training.history for training in contents.trainings)]
    stored = contents.metrics or next((own[0]["metrics"] for own in histories if own), {})
    if materials.setup is not None and (task := materials.setup.task).metric in stored:
        return Metric(task.metric, False, task.higher_is_better)
    named = contents.comparison or contents.front
    key = named["metric"] if named else next((key for key in stored if key != "loss"), "loss")
    return Metric(key, False, False if key == "loss" else None)
