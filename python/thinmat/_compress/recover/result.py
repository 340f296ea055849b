"""What `recover` returns."""

import os
from dataclasses import dataclass, field


@dataclass
class Recovery:
    """Losses are on held-out data. Printing it gives a summary."""

    measure: str = ""
    steps: int = 0
    tokens: int = 0  # trained on; a picture or a sound counts as one
    written_tokens: int = 0  # by the teacher
    seconds: float = 0.0  # in all
    writing_seconds: float = 0.0
    training_seconds: float = 0.0  # in the steps alone
    compiled: bool = False
    captured: bool = False  # whether each step was a CUDA graph
    recomputed: bool = False  # whether blocks ran twice, to save memory
    curve: list[tuple[int, float, float | None]] = field(default_factory=list)  # step, held-out, training

    @property
    def loss_before(self) -> float:
        return self.curve[0][1]

    @property
    def loss_after(self) -> float:
        """The lowest, since the weights that gave it are the ones kept."""
        return min(loss for _, loss, _ in self.curve)

    def __str__(self) -> str:
        work = (
            f"{self.steps:,} step{'s' * (self.steps != 1)} on {self.tokens:,} tokens in {self.seconds:.0f} s"
        )
        if self.loss_after == self.loss_before:
            stayed = f"Held-out {self.measure} stayed at {self.loss_before:.4g}"
            return f"{stayed} after {work}: the training was dropped"
        return f"Held-out {self.measure} fell from {self.loss_before:.4g} to {self.loss_after:.4g}, by {work}"

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the curve into a picture file. It needs matplotlib."""
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        axes = figure.subplots()
        steps, held_out, training = zip(*self.curve, strict=True)
        axes.plot(steps, held_out, marker="o", markersize=3, label="held out")
        axes.plot(steps[1:], training[1:], label="training")
        axes.set(xlabel="step", ylabel=self.measure, ylim=0)
        axes.legend()
        figure.savefig(path)
