"""Trainer hooks for periodic callbacks and the progress bar."""

from collections.abc import Callable

from detectron2.engine import HookBase

from adapt.utils.progress import create_progress_bar


class PeriodicCallback(HookBase):
    """Calls `callback` every `period` iterations, except after the last. Period 0 disables it."""

    def __init__(self, period: int, callback: Callable[[], None]) -> None:
        self.period, self.callback = period, callback

    def after_step(self) -> None:
        iteration_count = self.trainer.iter + 1
        if (
            self.period
            and iteration_count % self.period == 0
            and iteration_count < self.trainer.max_iter
        ):
            self.callback()


class ProgressBarHook(HookBase):
    def __init__(self, description: str, total: int | None) -> None:
        self.description, self.total = description, total

    def before_train(self) -> None:
        self.progress_bar = create_progress_bar(
            None, self.description, total=self.total, initial=self.trainer.start_iter
        )

    def after_step(self) -> None:
        loss = self.trainer.storage.history("total_loss").median(20)
        self.progress_bar.set_postfix_str(f"loss {loss:.2f}", refresh=False)
        self.progress_bar.update()

    def after_train(self) -> None:
        self.progress_bar.close()
