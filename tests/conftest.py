"""This process imports everything once and then forks the ranks, so it never starts threads or process groups."""

import os

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.setdefault("MINDSPEED_LLM_DEVICE", "cpu")

import pytest

import mindspeed_llm.cli.jobs  # noqa: F401
from tests.support import tiny


@pytest.fixture(scope="session", autouse=True)
def _warm_process(tmp_path_factory):
    import megatron.core.tokenizers.text.libraries  # noqa: F401
    import torch.utils.tensorboard  # noqa: F401

    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tied_llama(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("untied"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return tiny.save_jsonl(tmp_path_factory.mktemp("data") / "corpus.jsonl", tiny.texts(60))
