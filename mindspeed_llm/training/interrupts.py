"""Ctrl-C: the first ends the step and saves, and the second leaves at once."""

import contextlib
import os
import signal
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from types import FrameType

from megatron.training import get_run_config, get_signal_handler, get_train_state
from megatron.training.callbacks import Callback, CallbackContext

from mindspeed_llm import console, quiet
from mindspeed_llm.cluster.presses import Presses
from mindspeed_llm.errors import OrderlyInterrupt
from mindspeed_llm.patches.host_waits import signals_of
from mindspeed_llm.patches.saving import ending_steps_through
from mindspeed_llm.training.best import is_last_step

# Megatron gathers each rank's flag for SIGTERM as an integer. This one stands for Ctrl-C.
_PRESSED = 2


def saves_on_ctrl_c(args: Namespace) -> bool:
    is_megatrons = args.exit_signal == signal.SIGINT or args.exit_signal_handler_for_training
    return (
        bool(args.save and args.exit_signal_handler and not is_megatrons and not args.freeze_all_layers)
        and threading.current_thread() is threading.main_thread()
        and callable(signal.getsignal(signal.SIGINT))  # A shell has its background jobs ignore it.
    )


def _as_ctrl_c(line: str) -> str:
    return line.replace("receiving SIGTERM", "receiving SIGINT")


class Interrupts(Callback):
    def __init__(self) -> None:
        self._process, self._presses = os.getpid(), Presses()
        self._is_training = self._has_stopped = self._leaves = False
        self._earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Around the whole run, so that the data loader's workers inherit the handler."""
        signal.signal(signal.SIGINT, self._on_press)
        try:
            with ending_steps_through(self._end_step):
                yield
        except BaseException as error:
            if self._leaves:  # Torch's checkpoints wrap whatever is raised inside them.
                raise KeyboardInterrupt from None
            if isinstance(error, SystemExit) and not error.code:
                self._pass_on()
            raise
        else:
            self._pass_on()
        finally:
            signal.signal(signal.SIGINT, self._earlier[signal.SIGINT])
            if signal.getsignal(signal.SIGTERM) == self._leave:
                signal.signal(signal.SIGTERM, self._earlier[signal.SIGTERM])

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._signals, self._is_training = signals_of(get_signal_handler()), True

    def _on_press(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A worker, which the step still needs.
            return
        if not self._is_training:
            self._call_earlier()
        elif self._presses.is_new():
            (self._begin_to_stop if self._presses.count == 1 else self._leave)()

    def _begin_to_stop(self) -> None:
        self._signals.is_pressed = True
        if "TORCHELASTIC_RUN_ID" in os.environ:  # Torchrun passes the second one on as SIGTERM.
            signal.signal(signal.SIGTERM, self._leave)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            with contextlib.suppress(OSError):  # The handler may have interrupted a `print`, which is not reentrant.
                os.write(2, b"\nending this step, and saving. Another Ctrl-C leaves at once, without saving.\n")

    def _leave(self, *unused: object) -> None:
        self._leaves = True
        raise KeyboardInterrupt

    def _end_step(self, decide: Callable[[], bool], save: Callable[[], None]) -> bool:
        handler = get_signal_handler()
        # After the last step, a resumed run would have nothing to do, and so no last validation and no test.
        if self._presses.count and not is_last_step(get_train_state().iteration):
            handler._signal_received = handler._signal_received or _PRESSED
        with quiet.rewriting(_as_ctrl_c) if handler._signal_received == _PRESSED else contextlib.nullcontext():
            exits = decide()
        if exits:
            self._has_stopped = _PRESSED in handler.signals_received()
        if handler._signal_received == _PRESSED:
            handler._signal_received = False
        return exits

    def _pass_on(self) -> None:
        """All is saved. The signal was meant for the program, or for the script that would start its next command."""
        if self._has_stopped:
            run, iteration = get_run_config(), get_train_state().iteration
            console.say(
                f"stopped after step {iteration:,} of {run.train.train_iters:,}, which is saved in "
                f"{run.checkpoint.save}. Run the same command again to go on."
            )
        if self._earlier[signal.SIGINT] is signal.default_int_handler and (self._has_stopped or self._presses.count):
            raise OrderlyInterrupt
        if self._presses.count:
            self._call_earlier()

    def _call_earlier(self) -> None:
        if callable(earlier := self._earlier[signal.SIGINT]):
            earlier(signal.SIGINT, None)
