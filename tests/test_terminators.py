"""The warning that adapters cannot teach a model to stop."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_llm.job.terminators import sign_of_no_training
from tests.support import tiny, tuning
from tests.support.commands import PP2, finetune, long

RUN = ("--global-batch-size", 4, "--split", "100,0,0", "--train-iters", 1)
TEMPLATE = ("--chat-template", tuning.TEMPLATE.replace("</s>", "<r0>"))
RESERVED = list(range(tiny.WORDS + 3, tiny.WORDS + 11))
WARNING = "may not learn to stop"


def save_base(folder, *, has_twins, **changes):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_llama(folder, **changes))
    tokenizer.add_tokens([f"<r{index}>" for index in range(len(RESERVED))], special_tokens=True)
    tokenizer.save_pretrained(folder)
    if has_twins:
        tiny.set_head_rows(folder, RESERVED, 0.08 * torch.randn(64))
    return folder


@pytest.mark.parametrize(
    ("is_tied", "flags", "ranks"),
    [(False, ("--lora-r", 2), 1), (True, ("--qlora", *PP2), 2), long(True, ("--lora-r", 2), 1)],
)
def test_adapters_on_identical_special_rows_get_one_warning(chats, tmp_path, is_tied, flags, ranks):
    base = save_base(tmp_path / "base", has_twins=True, tie_word_embeddings=is_tied)
    chances = tuning.logits(tuning.load(base)).softmax(-1)[..., RESERVED]
    torch.testing.assert_close(chances, chances[..., :1].expand_as(chances))  # So none can pass an eighth.
    said = finetune("--hf-model", base, *TEMPLATE, "--data-path", chats, *RUN, *flags, ranks=ranks).stdout
    assert said.count(WARNING) == 1
    for words in ("'<r0>'", "7 other", "--add-tokens '<r0>'", "ends answers with '</s>'"):
        assert words in said


@pytest.mark.parametrize(
    ("has_twins", "flags"),
    [
        (False, (*TEMPLATE, "--lora-r", 2)),
        (True, TEMPLATE),
        (True, ("--chat-template", tuning.TEMPLATE, "--lora-r", 2)),
        (True, (*TEMPLATE, "--lora-r", 2, "--add-tokens", "<r0>")),
    ],
    ids=["learnt", "in-full", "ends-with-eos", "trained-row"],
)
def test_there_is_no_warning_for_a_learnt_terminator_or_a_cure(chats, tmp_path, has_twins, flags):
    base = save_base(tmp_path / "base", has_twins=has_twins)
    assert WARNING not in finetune("--hf-model", base, "--data-path", chats, *RUN, *flags).stdout


@pytest.mark.parametrize(("mean_resizing", "sign"), [(True, "the mean"), (False, "random initial")])
def test_a_row_that_transformers_has_just_added_is_found(tmp_path, mean_resizing, sign):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_llama(tmp_path), initializer_range=0.02)
    model.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=mean_resizing)
    head = model.lm_head.weight.detach()
    assert sign in sign_of_no_training(head[-1], head[:3], head[3:131], 0.02)
    assert not any(sign_of_no_training(row, head[:3], head[3:131], 0.02) for row in head[131:-1])


def test_a_row_of_zeros_is_found():
    assert "zero" in sign_of_no_training(torch.zeros(64), torch.empty(0, 64), torch.randn(128, 64), 0.02)


@pytest.mark.long
@pytest.mark.parametrize(("model", "warns"), [("SmolLM2-135M", True), ("SmolLM2-135M-Instruct", False)])
def test_smollm2_learnt_its_terminator_only_in_its_instruct_release(chats, model, warns):
    template = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").chat_template
    flags = ("--chat-template", template, "--lora-r", 2, "--data-path", chats, *RUN, "--global-batch-size", 1)
    assert (WARNING in finetune("--hf-model", f"HuggingFaceTB/{model}", *flags).stdout) == warns
