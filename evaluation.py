"""`mindspeed-llm evaluate` for torchrun: `torchrun --nproc_per_node 8 evaluation.py FLAGS`."""

import sys

from mindspeed_llm.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
