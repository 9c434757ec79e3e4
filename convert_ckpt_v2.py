"""`mindspeed-llm convert` as a script: `python convert_ckpt_v2.py FLAGS`. With `--output` it is `export`."""

from mindspeed_llm.cli.main import program

if __name__ == "__main__":
    program("convert")
