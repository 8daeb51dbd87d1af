"""How far training has come, and how long it still needs."""

import time

from relvit_keras.progress import Heartbeat, has_terminal, progress, time_left


class Pace:
    """A bar for each epoch on a terminal. In a log, a line about every half minute."""

    def __init__(self, epochs: int, steps: int | None) -> None:
        self._epochs, self._steps = epochs, steps
        self._heartbeat = Heartbeat()
        self._first: tuple[float, int] | None = None  # The time and the step of the first batch.
        self._bar = progress(None, "")
        self._epoch = 0

    @property
    def title(self) -> str:
        return f"Epoch {self._epoch + 1}/{self._epochs}"

    def begin_epoch(self, epoch: int, batches: int) -> None:
        self._epoch = epoch
        if has_terminal():
            self._bar = progress(None, self.title, self._steps, initial=batches)

    def trained(self, batches: int, loss: float) -> None:
        if has_terminal():
            self._bar.set_postfix(loss=loss, refresh=False)
            self._bar.update(batches - self._bar.n)
        elif not self._steps:
            self._heartbeat.say(f"{self.title}  batch {batches:,}  loss {loss:.4g}")
        else:
            place = f"{self.title}  batch {batches:,} of {self._steps:,}  loss {loss:.4g}"
            self._heartbeat.say(place + self._left(self._epoch * self._steps + batches))

    def validating(self) -> None:
        if not has_terminal():
            self._heartbeat.say(f"{self.title}  validating")

    def close(self) -> None:
        self._bar.close()

    def _left(self, step: int) -> str:
        """Of the whole run. The first batch sets no pace, as it includes compiling."""
        began, first = self._first = self._first or (time.monotonic(), step)
        steps_left = self._epochs * (self._steps or 0) - step
        return time_left(time.monotonic() - began, step - first, steps_left)
