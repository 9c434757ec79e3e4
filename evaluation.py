"""`mindspeed-llm evaluate` for torchrun: `torchrun --nproc_per_node 8 evaluation.py FLAGS`."""

from mindspeed_llm.cli.main import program

if __name__ == "__main__":
    program("evaluate")
