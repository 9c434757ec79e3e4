"""`plan`'s result as text."""

from typing import Any

from mindspeed_llm import device
from mindspeed_llm.device.tracing.step import Figures
from mindspeed_llm.job.plan import KINDS, ON_THE_HOST, USABLE


def text_of(result: dict[str, Any], device_memory: float | None) -> str:
    return "\n".join(_lines(result, device_memory) + (_trace_lines(result["trace"]) if "trace" in result else []))


def _lines(result: dict[str, Any], device_memory: float | None) -> list[str]:
    layout, stages = result["layout"], result["stages"]
    unit, scale = ("GiB", 1024) if result["peak_memory_mib"] >= 1024 else ("MiB", 1)
    sizes = [
        f"{name} {layout[name]}" for name in ("data", "tensor", "pipeline", "context", "expert") if layout[name] > 1
    ]
    count, bubble = str(layout["micro_batches"]), f"{layout['pipeline_bubble']:.1%}"
    if layout["fewest_micro_batches"] < layout["micro_batches"]:  # Short samples are joined.
        count = f"up to {count}"
    if layout["largest_pipeline_bubble"] > layout["pipeline_bubble"]:
        bubble += f" to {layout['largest_pipeline_bubble']:.1%}"
    lines = [
        *result["notes"],
        f"model     {result['parameters']:,} parameters, {result['trained_parameters']:,} trained",
        f"layout    {', '.join([f'{result["world_size"]:,} rank(s)', *sizes])}",
        f"pipeline  {count} micro-batch(es) a step, bubble {bubble}",
        f"\nOn each rank, with memory in {unit}:",
        f"{'stage':>5} {'layers':>6} {'parameters':>15}" + "".join(f" {kind:>11}" for kind in KINDS),
    ]
    for number, stage in enumerate(stages):
        figures = "".join(f" {stage[f'{kind}_mib'] / scale:11,.1f}" for kind in KINDS)
        lines.append(f"{number:5} {stage['layers']:6} {stage['parameters']:15,}{figures}")
    state, activations = (max(stage[f"{kind}_mib"] for stage in stages) / scale for kind in ON_THE_HOST)
    if state or activations:
        lines.append(
            f"\nA rank swaps up to {state:,.1f} {unit} of optimizer state and {activations:,.1f} {unit} of activations "
            "to pinned host memory."
        )
    if save := result.get("save"):
        whole, own, on_device, on_host = (f"{size / scale:,.1f} {unit}" for size in save.values())
        lines.append(
            f"\nA checkpoint has {whole}. A rank writes up to {own}, with {on_device} more device memory and at most "
            f"{on_host} of host memory."
        )
    if device_memory is None:
        return [*lines, "\nThe job would start."]
    room = f"{USABLE:.0%} of {device_memory:g} GiB"
    lines.append(
        f"\nThe job would start{f', and fits in {room}' if result['fits'] else f', but does not fit in {room}'}."
    )
    if not result["layouts"]:
        return [*lines, "No layout fits. Use more ranks, a lower --micro-batch-size or --seq-length, or --qlora."]
    lines += ["Layouts that fit, likely fastest first:", f"{'speed':>5} {'GiB':>6} {'bubble':>6}  flags"]
    return lines + [
        f"{each['speed']:5.0%} {each['peak_memory_mib'] / 1024:6.1f} {each['pipeline_bubble']:6.1%}  {each['flags']}"
        for each in result["layouts"]
    ]


def _trace_lines(trace: Figures) -> list[str]:
    text = [
        f"\nOne step of one rank, traced for {device.current().name}:",
        f"host      {trace['launches']:,} launches, {trace['python_calls']:,} Python calls, "
        f"{trace['host_waits']} wait(s)",
        f"device    {trace['kernels']:,} kernels, {trace['tflop']:,.2f} TFLOP, {trace['device_gb']:,.1f} GB read and "
        f"written, {trace['peak_memory_mib']:,.0f} MiB at the peak",
        *([f"optimizer {moved:.1f} bytes a parameter"] if (moved := trace["optimizer_bytes_per_parameter"]) else []),
        f"network   {trace['collective_gb']:,.2f} GB in collectives, of which {trace['overlapped_collective_gb']:,.2f} "
        "have a matmul or attention to hide behind",
        *(
            f"          {each['kind']}: {each['gb']:,.2f} GB, of which {each['overlapped_gb']:,.2f}, behind "
            f"{each['behind_tflop']:,.2f} TFLOP"
            for each in trace["collectives"]
            if each["gb"] >= 0.005
        ),
        "time      not predicted: this device's rates are not known"
        if trace["hardware"] is None
        else f"time      predicted for an {trace['hardware']}, without the collectives: {trace['step_ms']:,.1f} ms, of "
        f"which the device is busy {trace['busy_ms']:,.1f}; the floor is {trace['floor_ms']:,.1f}",
        f"\n{'calls':>7} {'GB':>8}{' predicted ms' if trace['hardware'] else ''}  costliest operators",
    ]
    for each in trace["operators"]:
        time = "" if each["ms"] is None else f" {each['ms']:12,.1f}"
        text.append(f"{each['calls']:7,} {each['gb']:8,.1f}{time}  {each['name']}")
    waits = [f"{each['count']:7,}  {each['source']}" for each in trace["waits"]]
    return [*text, f"\n{'times':>7}  the host waits for the device at", *waits] if waits else text
