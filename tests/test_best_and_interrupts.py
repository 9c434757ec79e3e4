"""The best checkpoint, early stopping and Ctrl-C, and the state that carries them over a resume."""

import os

import torch
from megatron.training.callbacks import Callback

from mindspeed_llm import api
from mindspeed_llm.checkpoint.state import State, Stateful
from mindspeed_llm.training.listeners import RecordListener
from tests.support.forking import fork_ranks


class Diary(Callback, Stateful, RecordListener):
    state_name = "diary"

    def __init__(self):
        self.steps, self.own, self.parts, self.has_failed = [], torch.zeros(1), {}, None

    def on_train_step_end(self, context):
        self.own += 1 + int(os.environ["RANK"])

    def take_record(self, record):
        self.steps.append(record["iteration"])

    def close(self, *, has_failed):
        self.has_failed = has_failed

    def state_to_save(self):
        return State({"steps": self.steps}, {os.environ["RANK"]: {"own": self.own}})

    def restore_state(self, stored):
        self.steps = stored.values["steps"]
        self.parts = {name: float(stored.part(name)["own"]) for name in stored.part_names()}


def test_a_callbacks_state_reaches_every_host_and_comes_back(llama, corpus, tmp_path):
    job = {"hf_model": llama, "data_path": corpus, "seq_length": 32, "train_iters": 3, "split": "100,0,0"}
    job |= {"save": "out", "no_shared_storage": True, "async_save": True}

    def program():
        (host := tmp_path / os.environ["RANK"]).mkdir()
        os.chdir(host)
        os.environ["LOCAL_RANK"] = "0"
        api.pretrain(**job, exit_interval=2, callbacks=[first := Diary()])
        api.pretrain(**job, callbacks=[second := Diary()])
        assert (first.has_failed, second.has_failed) == (False, False)
        assert second.steps == ([1, 2, 3] if host.name == "1" else [1, 2])
        assert second.parts == {"0": 2, "1": 4}

    outcome = fork_ranks(program, 2)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
