"""`mindspeed-llm preprocess` as a script: `python preprocess_data.py FLAGS`."""

from mindspeed_llm.cli.main import program

if __name__ == "__main__":
    program("preprocess")
