"""How far a run has come, in steps or in time."""

from time import monotonic

from nextok.training.neural.plan import Plan

_LEAST_TRAINING_SHARE = 0.25  # of the time, even if preparing has used it all


class Clock:
    def __init__(self, plan: Plan, called_at: float, earlier_seconds: float) -> None:
        """Preparing began at `called_at`, and counts. So does a resumed run's earlier time."""
        self.budget = (plan.minutes or 0) * 60
        self._steps = plan.steps
        self._origin, self._started = called_at - earlier_seconds, monotonic()
        self._first_share = min(earlier_seconds / self.budget, 0.99) if self.budget else 0
        self._first_progress: float | None = None
        self._reserved = self._share = 0.0

    @property
    def spent(self) -> float:
        return monotonic() - self._origin

    @property
    def training_seconds(self) -> float:
        return max(monotonic() - self._started, 1e-9)

    def reserve(self, seconds: float) -> None:
        """Leave this long for what follows the last step."""
        self._reserved = seconds

    def progress(self, step: int) -> float:
        """From 0 to 1, and never less than before."""
        if self.budget:
            rest = 1 - self._first_share
            allowed = self._origin + self.budget - self._reserved - self._started
            allowed = max(allowed, _LEAST_TRAINING_SHARE * rest * self.budget)
            self._share = max(
                self._share, self._first_share + rest * self.training_seconds / allowed
            )
        progress = min(1, max(self._share, step / self._steps if self._steps else 0))
        if self._first_progress is None:
            self._first_progress = progress
        return progress

    def midway(self, progress: float) -> float:
        """Where the next step lies in the schedule, which is zero at both its ends."""
        return min(progress + 0.5 / (self._steps or 1000), (1 + progress) / 2)

    def left(self, progress: float) -> float:
        gained = max(progress - (self._first_progress or 0), 1e-9)
        return self.training_seconds * (1 - progress) / gained
