"""Marking each parameter with the optimizer and the learning rate that it gets."""

from argparse import Namespace

import torch

from mindspeed_llm.device.muon import is_matrix_name
from mindspeed_llm.models.adapted import ADAPTER_MARK
from mindspeed_llm.models.shards import EXPERTS


def mark(args: Namespace, stages: list[torch.nn.Module]) -> list[torch.nn.Module]:
    """Before the stages are wrapped, since Muon's parameters may get buffers of their own."""
    for stage in stages:
        if args.optimizer == "muon":
            _mark_for_muon(stage)
        if args.lora_plus_ratio is not None:
            for name, parameter in stage.named_parameters():
                vars(parameter)["lr_ratio"] = _lora_plus_ratio(args, name, parameter)
    return stages


def _is_stacked(name: str) -> bool:
    return EXPERTS in name and f"{EXPERTS}local_experts." not in name


def _own_axes(name: str, parameter: torch.Tensor) -> int:
    return parameter.dim() - _is_stacked(name)


def _lora_plus_ratio(args: Namespace, name: str, parameter: torch.Tensor) -> float:
    """The groups are PEFT's, in which vectors go with B."""
    is_factor = ADAPTER_MARK in name and name.endswith(("_A", "_B"))
    if is_factor and name.startswith("embedding."):
        return args.lora_plus_embedding_lr / args.lr if args.lr else 0
    return args.lora_plus_ratio if (is_factor and name.endswith("_B")) or _own_axes(name, parameter) == 1 else 1


def _mark_for_muon(stage: torch.nn.Module) -> None:
    """Megatron goes by the number of axes. It would take stacked biases and tables, and leave stacked experts."""
    for name, parameter in stage.named_parameters():
        if ".layers." not in name or not is_matrix_name(name) or _own_axes(name, parameter) != 2:
            vars(parameter)["use_muon"] = False
        elif _is_stacked(name):
            vars(parameter)["stacks_matrices"] = True
