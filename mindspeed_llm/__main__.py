from mindspeed_llm.cli.main import program

if __name__ == "__main__":
    program()
