"""A linear layer that every tensor-parallel rank holds whole: dense, NF4 or fp8."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_llm import device
from mindspeed_llm.config import LayerSettings
from mindspeed_llm.layers import fp8, nf4
from mindspeed_llm.layers.norm import sum_gradients_over_tensor_ranks


class LinearNoTP(torch.nn.Linear):
    """A `torch.nn.Linear` that a `ModuleSpec` can build. It returns one tensor, with the bias added."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        config: Any,
        *,
        bias: bool = True,
        init_method: Callable[[Tensor], Any] | None = None,
        tp_group: Any = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("skip_weight_param_allocation"):
            raise ValueError("LinearNoTP always has its own weight, so skip_weight_param_allocation must be False")
        self.config, self.tp_group = config, tp_group
        self.init_method = init_method or getattr(config, "init_method", None)
        where = torch.device("cpu") if config.use_cpu_initialization else device.current().torch_device()
        super().__init__(
            input_size, output_size, bias, kwargs.get("device", where), kwargs.get("dtype", config.params_dtype)
        )
        settings = LayerSettings.of(config)
        self.fp8_format = settings.linear_fp8_format or getattr(config, "fp8", None)
        sum_gradients_over_tensor_ranks(self, config.sequence_parallel)

    def reset_parameters(self) -> None:
        """Draws from the default stream, which Megatron keeps equal across tensor-parallel ranks."""
        if not self.config.perform_initialization:
            return
        if self.init_method is None:
            super().reset_parameters()
            return
        self.init_method(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    @property
    def is_quantized(self) -> bool:
        return nf4.is_quantized(self.weight)

    def quantize(self, *, double: bool = False) -> None:
        """Replace the weight by a frozen NF4 copy. With `double`, its scales are quantised too."""
        if not self.is_quantized:
            self.weight = nf4.quantize(self.weight, double=double)

    def forward(self, input: Tensor) -> Tensor:
        if input.size(-1) != self.in_features:
            raise RuntimeError(f"LinearNoTP takes {self.in_features} features, not {input.size(-1)}")
        if self.is_quantized:
            if self.fp8_format:
                raise RuntimeError("a LinearNoTP multiplies in NF4 or in fp8, not both: leave out --fp8-format")
            output = nf4.linear(input, self.weight)
        elif self.fp8_format:
            output = fp8.linear(input, self.weight, self.fp8_format)
        elif input.itemsize > self.weight.itemsize:  # As under --fp32-residual-connection.
            output = F.linear(input, self.weight.to(input.dtype))
        else:
            return F.linear(input, self.weight, self.bias)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict[str, Any]:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            sharded_offsets=sharded_offsets,
            # This entry's length varies with its content, so it is stored as an object.
            extra_state_suffix=nf4.STATE_KEY,
            tp_group=self.tp_group or parallel_state.get_tensor_model_parallel_group(),
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.is_quantized:
            return
        if LayerSettings.of(self.config).qlora_save_dequantize:
            destination[f"{prefix}weight"] = nf4.dequantize(self.weight)
        else:
            destination[f"{prefix}weight"] = self.weight.data
            destination.update({f"{prefix}weight.{key}": value for key, value in nf4.statistics(self.weight).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = f"{prefix}weight"
        state_dict.pop(f"{prefix}_extra_state", None)
        stored = {name[len(key) + 1 :]: state_dict.pop(name) for name in list(state_dict) if name.startswith(f"{key}.")}
        given = state_dict.get(key)
        if given is not None and (stored or given.dtype == torch.uint8 or self.is_quantized):
            # An error even when loading leniently: new codes with old scales are nonsense.
            if problem := self._load_quantized(key, given, stored):
                error_msgs.append(problem)
            state_dict[key] = self.weight.data
        super()._load_from_state_dict(
            state_dict,
            prefix,
            local_metadata | {"assign_to_params_buffers": False} if self.is_quantized else local_metadata,
            strict,
            missing_keys,
            unexpected_keys,
            error_msgs,
        )

    def _load_quantized(self, key: str, given: Tensor, stored: dict[str, Tensor]) -> str | None:
        """Take on a stored NF4 weight, or quantise a dense one as this layer is. Returns what is wrong, if anything."""
        where = given.device if self.weight.is_meta else self.weight.device
        weight: Any
        if stored or given.dtype == torch.uint8:
            if missing := nf4.missing_statistics(stored):
                return f"{key} is quantised, but {', '.join(f'{key}.{name}' for name in missing)} is missing"
            weight = nf4.restore(given, stored, where)
        else:
            weight = nf4.quantize(given.to(where), double="nested_absmax" in nf4.statistics(self.weight))
        shape, expected = tuple(weight.quant_state.shape), (self.out_features, self.in_features)
        if shape != expected:
            return f"size mismatch for {key}: the stored weight is {shape} and the layer's is {expected}"
        self.weight = weight
        return None


class LinearNoTPWithBiasSlot(LinearNoTP):
    """For the places where Megatron unpacks `(output, bias)`."""

    def forward(self, input: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(input), None
