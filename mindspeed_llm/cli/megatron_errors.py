"""Plain words for the ways in which Megatron stops."""

import contextlib
import traceback
from argparse import Namespace
from collections.abc import Iterator

from megatron.training import arguments as megatron_arguments
from torch.distributed.checkpoint import CheckpointException

from mindspeed_llm.errors import UserError


@contextlib.contextmanager
def refusals_as_errors(*, also_failures: bool = True) -> Iterator[None]:
    """Around Megatron's checks of its flags, most of which are assertions."""
    kinds: tuple[type[Exception], ...] = (AssertionError, ValueError, NotImplementedError)
    kinds += (RuntimeError, ImportError) if also_failures else ()
    try:
        yield
    except kinds as error:
        raise _refusal(error) from error


def validate(args: Namespace) -> None:
    # Megatron's own fp8 setting leads into TransformerEngine's code.
    args.linear_fp8_format = None
    if args.transformer_impl == "local":
        args.linear_fp8_format, args.fp8 = args.fp8, None
    with refusals_as_errors():
        megatron_arguments.validate_args(args)


@contextlib.contextmanager
def failures_explained(args: Namespace) -> Iterator[None]:
    """Around a running job. What cannot be put down to the user's input keeps its traceback."""
    try:
        yield
    except UserError:
        raise
    except (Exception, CheckpointException) as error:
        frames = traceback.walk_tb(error.__traceback__)
        inside = {frame.f_code.co_name for frame, _ in frames if frame.f_globals["__name__"].startswith("megatron.")}
        if "validate_result" in inside:
            raise UserError(
                "the loss or a gradient is NaN or infinite, so training stopped before it reached the weights. "
                "Lower --lr, or use --bf16 in place of --fp16."
            ) from error
        if "load_checkpoint" in inside:
            raise UserError(
                f"the checkpoint in {args.load} cannot be loaded: {_reason(error)}. Give the flags that it was "
                "trained with or, if it is damaged, go back to an earlier one."
            ) from error
        if "save_checkpoint" in inside:
            raise UserError(
                f"--save {args.save}: the checkpoint could not be written: {_reason(error)}. Earlier ones are "
                "unchanged; check the free space, and run the same command again."
            ) from error
        if isinstance(error, AssertionError | ValueError | NotImplementedError) and not inside & {"train", "evaluate"}:
            raise _refusal(error) from error
        raise


def _refusal(error: BaseException) -> UserError:
    return UserError(f"Megatron refuses these flags: {_reason(error)}")


def _reason(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error, _ = next(iter(error.failures.values()))
    if text := " ".join(str(error).split()).rstrip("."):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__} at `{frames[-1].line}`" if frames else type(error).__name__
