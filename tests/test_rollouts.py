"""The engine that rollouts and `generate` share, against transformers and against itself in other layouts."""

import numpy as np
import pytest
import torch

from mindspeed_llm.api import load
from mindspeed_llm.inference.decoding import Decoding
from tests.support import families
from tests.support.commands import PP2
from tests.test_generation import NEW, PROMPTS, in_layout

SAMPLED = Decoding(max_new_tokens=NEW, temperature=0.8, seed=5)


@pytest.mark.parametrize(("ranks", "flags"), [(2, PP2)])
def test_log_probabilities_equal_transformers(tmp_path, ranks, flags):
    folder = families.save_model(tmp_path, "llama", eos_token_id=list(range(2, 251, 25)))
    oracle = families.load(folder)

    def check():
        model = load(*families.flags(folder), *flags, micro_batch_size=4)
        found = model.roll_out(PROMPTS, SAMPLED, group_size=3, first=7, is_chat=False)
        assert len(found) == 3 * len(PROMPTS)
        for index, each in enumerate(found):
            prompt, ids = PROMPTS[index // 3], torch.from_numpy(each.token_ids).long()
            logits = oracle(torch.tensor([prompt + ids.tolist()])).logits[0, len(prompt) - 1 : -1].detach()
            np.testing.assert_allclose(each.log_probs, (logits / 0.8).log_softmax(1)[range(len(ids)), ids], atol=1e-5)

    in_layout(check, ranks)
