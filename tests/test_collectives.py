"""A whole step's collectives: adapters, the head's slices and the embedding's norm add none to a layer or a slice."""

import collections
import contextlib
import json
import os

import pytest

from tests.support import tiny
from tests.support.commands import SP, TP2, at_step, pretrain
from tests.support.ranks import counting_collectives


@pytest.fixture(scope="module")
def count(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    models = {layers: tiny.save_llama(folder / str(layers), num_hidden_layers=layers) for layers in (1, 3)}

    def watch_the_second_step():
        stack, seen = contextlib.ExitStack(), []

        def stop(context):
            stack.close()
            (folder / f"rank-{os.environ['RANK']}").write_text(json.dumps(seen[0]))

        at_step(2, lambda context: seen.append(stack.enter_context(counting_collectives())))()
        at_step(3, stop)()

    def of_a_step(layers, *flags):
        command = ("--hf-model", models[layers], "--data-path", corpus, "--split", "100,0,0", "--seq-length", 16)
        pretrain(*command, "--train-iters", 3, *TP2, *flags, ranks=2, before=watch_the_second_step)
        return collections.Counter(json.loads((folder / "rank-0").read_text()))

    return of_a_step


# Each of a layer's two blocks sums once in each direction. Split sequences make that a gather and a scatter, and the
# block's input is gathered again for its weight's gradient.
@pytest.mark.parametrize(("layout", "per_layer"), [((), 4), (SP, 10)], ids=["tensor", "sequence"])
def test_only_the_layers_own_sums_grow_with_the_model(count, layout, per_layer):
    shallow, deep = (count(layers, *layout) for layers in (1, 3))
    assert (deep - shallow).total() == 2 * per_layer
    assert count(3, *layout, "--output-layer-slice-num", 7, "--embed-layernorm") == deep
    adapted = [count(layers, *layout, "--qlora") for layers in (1, 3)]
    assert adapted[1] - adapted[0] == deep - shallow
    assert (adapted[1] - deep).total() <= 1  # The factors' gradients, all in one sum.
