"""The trainer's callback: the progress bar, the speed, and a clean stop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from kt_kernel.base._printing import say
from kt_kernel.base._ranks import is_first_rank, on_any_rank

_SECONDS_BETWEEN_LINES = 30  # where there is no terminal for a bar


class Progress(TrainerCallback):
    """`tokens` (without padding) and `seconds` cover the steps of this process, and no saving or evaluation."""

    def __init__(self) -> None:
        self.tokens, self.seconds = 0, 0.0
        self.stopping = False
        self._bar: Any = None
        self._next_line = 0.0

    @property
    def speed(self) -> str:
        return f"{self.tokens / self.seconds:,.0f} tokens/s"

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The first Ctrl-C, SIGTERM or hang-up ends the step and saves a checkpoint; a second one acts at once."""
        previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        if previous[signal.SIGHUP] == signal.SIG_IGN:  # under nohup
            del previous[signal.SIGHUP]

        def restore() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def stop(number: int, _: object) -> None:
            self.stopping = True
            if number != signal.SIGHUP:  # A closing terminal sends it twice.
                restore()

        for number in previous:
            signal.signal(number, stop)
        try:
            yield
        finally:
            restore()
            if self._bar is not None:
                self._bar.close()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._bar = tqdm(
            desc="training",
            total=state.max_steps,
            initial=state.global_step,
            unit="step",
            mininterval=1,
            disable=None if is_first_rank() else True,  # With None it needs a terminal.
        )
        self._seen = state.num_input_tokens_seen
        state.save_steps = int(args.save_steps)  # A resumed state would keep the old one.

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.seconds += time.perf_counter() - self._began
        self.tokens = state.num_input_tokens_seen - self._seen
        self._bar.update()
        if on_any_rank(self.stopping):
            control.should_save = control.should_training_stop = True

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **extras: Any) -> None:
        logs = extras["logs"]
        if "loss" not in logs:
            return
        # Logging comes before saving, so a checkpoint never holds the broken weights.
        if not math.isfinite(logs["loss"] + logs.get("grad_norm", 0)):
            raise RuntimeError(f"the loss or its gradient is not finite at step {state.global_step}: lower the rate")
        figures = f"loss {logs['loss']:.3f}, {self.speed}"
        if not self._bar.disable:
            self._bar.set_postfix_str(figures, refresh=False)
        elif time.monotonic() >= self._next_line or state.global_step == state.max_steps:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            say("step", f"{state.global_step:,} of {state.max_steps:,}: {figures}")
