"""`mindspeed-llm finetune` for torchrun: `torchrun --nproc_per_node 8 posttrain_gpt.py FLAGS`."""

from mindspeed_llm.cli.main import program

if __name__ == "__main__":
    program("finetune")
