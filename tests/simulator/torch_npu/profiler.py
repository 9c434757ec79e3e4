"""torch_npu's profiler, which is not torch's and does not take torch's schedule."""

import json
from pathlib import Path


class schedule:
    def __init__(self, wait, active, warmup=0, repeat=0, skip_first=0):
        self.steps = wait + warmup + active


class profile:
    def __init__(
        self, *, schedule, on_trace_ready, record_shapes=False, with_stack=False, execution_trace_observer=None
    ):
        self._steps, self._when_ready = schedule.steps, on_trace_ready
        self.execution_trace_observer = execution_trace_observer

    def start(self):
        pass

    def step(self):
        pass

    def stop(self):
        self._when_ready(self)

    def export_chrome_trace(self, output_path):
        Path(output_path).write_text(json.dumps({"simulated_steps": self._steps}))
