"""`mindspeed-llm pretrain` for torchrun: `torchrun --nproc_per_node 8 pretrain_gpt.py FLAGS`."""

import sys

from mindspeed_llm.cli.main import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
