"""`mindspeed-llm generate` for torchrun: `torchrun --nproc_per_node 8 inference.py FLAGS`. `--chat` makes it `chat`."""

from mindspeed_llm.cli.main import program

if __name__ == "__main__":
    program("generate")
