"""Switching off, with a note, the overlaps and savings that this job cannot have. So `plan` does not count them."""

from mindspeed_llm import device
from mindspeed_llm.device import npu_variables
from mindspeed_llm.job.arguments import Arguments
from mindspeed_llm.job.idle import switch_off
from mindspeed_llm.layers.dispatch import against_sorting
from mindspeed_llm.models.gpt import can_group_experts
from mindspeed_llm.peft.settings import AdapterSettings

_ALL_TO_ALL = "moe_alltoall_overlap_comm", "moe_fb_overlap"
_TENSOR = "use_ascend_mc2", "use_ascend_coc"
_FUSION, _ZERO_MEMORY = ("gemm_gradient_accumulation_fusion",), ("moe_zero_memory",)


def settle(arguments: Arguments, adapter: AdapterSettings | None, *, trains: bool) -> None:
    args = arguments.args
    if args.moe_zero_memory == "disable":
        args.moe_zero_memory = None
    switch_off(arguments, ("coc_parallel_num",), {"without --use-ascend-coc": not any(map(vars(args).get, _TENSOR))})
    switch_off(arguments, (*_ZERO_MEMORY, *_FUSION), {"without training": not trains})
    switch_off(arguments, _ALL_TO_ALL, {"without expert parallelism": args.expert_model_parallel_size == 1})
    switch_off(arguments, (*_ZERO_MEMORY, *_FUSION), {"without experts": not args.num_experts})
    switch_off(arguments, _TENSOR, {"without tensor parallelism": args.tensor_model_parallel_size == 1})
    not_ours = {
        "in layers other than our own": args.spec is not None or args.transformer_impl != "local",
        "with --no-fast-path": not args.fast_path,
    }
    switch_off(arguments, (*_ALL_TO_ALL, *_ZERO_MEMORY, *_FUSION, *_TENSOR), not_ours)
    _settle_experts(arguments, adapter)
    switch_off(arguments, ("use_ascend_coc",), {"with --coc-parallel-num 1": args.coc_parallel_num == 1})
    if args.coc_parallel_num == 1:  # MC2 takes the default where it falls back to chunks.
        args.coc_parallel_num = None
    obstacle = npu_variables.against_graphs() if device.current().name == "npu" else None
    if obstacle and args.device_graphs == "on":
        arguments.tell(f"note: --device-graphs does not work with {obstacle}, so it is off.")
    if obstacle:
        args.device_graphs = "off"


def _settle_experts(arguments: Arguments, adapter: AdapterSettings | None) -> None:
    args = arguments.args
    if not any(getattr(args, name) for name in (*_ALL_TO_ALL, *_ZERO_MEMORY, *_FUSION)):
        return
    ungrouped = {
        "with these experts' activation, or --use-cpu-initialization": not can_group_experts(args),
        f"with --ckpt-format {args.ckpt_format}": adapter is None and args.ckpt_format != "torch_dist",
        f"with --optimizer {args.optimizer}": adapter is None and args.optimizer not in ("adam", "sgd", "muon"),
    }
    switch_off(arguments, (*_ALL_TO_ALL, *_ZERO_MEMORY, *_FUSION), ungrouped)
    had_own_overlap, args.moe_shared_expert_overlap = args.moe_shared_expert_overlap, False
    obstacle = against_sorting(args)
    switch_off(arguments, (*_ALL_TO_ALL, *_ZERO_MEMORY), {f"with {obstacle}": obstacle})
    # Our chunks run the shared experts behind the all-to-all themselves.
    in_chunks = any(getattr(args, name) for name in (*_ALL_TO_ALL, *_ZERO_MEMORY))
    args.moe_shared_expert_overlap = had_own_overlap and not in_chunks
    target = device.current().name if args.device == "auto" else args.device  # `plan` runs on another.
    elsewhere = {"outside an NPU: other devices always add in the matmul": target != "npu"}
    switch_off(arguments, _FUSION, elsewhere)
