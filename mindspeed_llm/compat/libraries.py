"""Which installed libraries a job asks for. Megatron's parser cannot say, since it comes with Megatron's import."""

from argparse import Namespace
from collections.abc import Sequence

from mindspeed_llm import device, libraries
from mindspeed_llm.compat import triggers
from mindspeed_llm.compat.table import SPEC_PACKAGE
from mindspeed_llm.errors import UserError
from mindspeed_llm.job.entries import Entry
from mindspeed_llm.job.flags import Parser
from mindspeed_llm.job.parsing import parse

_OFF = ("false", "no", "off")


def choose(command: str, entries: Sequence[Entry]) -> None:
    """Hides from Megatron all that the job does not ask for."""
    values = _values_of(entries)
    flags = [each.flag for each in entries]
    wanted = [name for name, starts in libraries.SERVICES.items() if any(flag.startswith(starts) for flag in flags)]
    gets_engine = (
        values.transformer_impl == ["transformer_engine"]
        and not _is_mindspeeds(command, entries, values)
        and device.current().runs_cuda_extensions
        and libraries.is_installed("transformer_engine")
    )
    if gets_engine or (values.spec and not values.spec[0].startswith(SPEC_PACKAGE)):
        wanted += [*libraries.KERNELS, *libraries.IMPORTED]
    elif problem := libraries.problem_for_our_layers():
        raise UserError(problem)
    libraries.show(wanted)
    libraries.hide(set(libraries.ALL) - set(wanted))
    if gets_engine and not libraries.is_visible("transformer_engine"):
        raise UserError(
            "--transformer-impl transformer_engine comes too late: Megatron is loaded without TransformerEngine. Run "
            "this job in a process of its own, and call mindspeed_llm.libraries.show() just before importing Megatron."
        )


def _values_of(entries: Sequence[Entry]) -> Namespace:
    parser = Parser()
    for name in ("transformer_impl", "spec", *triggers.VALUES):
        parser.add_argument(f"--{name.replace('_', '-')}", nargs="+")
    try:
        return parse("", [each for each in entries if each.flag in parser._option_string_actions], parser).namespace()
    except UserError:  # The whole parser reports it, with everything else that is wrong.
        return parser.parse_args([])


def _is_mindspeeds(command: str, entries: Sequence[Entry], values: Namespace) -> bool:
    """Such a command gets our layers, whatever it names."""
    latest = {each.flag: each.value for each in sorted(entries, key=lambda each: each.layer)}
    flags = [flag for flag, value in latest.items() if value is not None and str(value).lower() not in _OFF]
    has_value = any(getattr(values, name) == [each] for name, listed in triggers.VALUES.items() for each in listed)
    has_spec = bool(values.spec) and values.spec[0].removeprefix(SPEC_PACKAGE) in triggers.SPECS
    return has_value or has_spec or triggers.among(command, flags, triggers.FOR_DEFAULTS | triggers.MARKING)
