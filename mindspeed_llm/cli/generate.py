"""`generate`, and `chat` with its prompts given."""

from argparse import Namespace
from collections.abc import Sequence

from mindspeed_llm import console
from mindspeed_llm.cli import chat
from mindspeed_llm.cli.replies import print_reply, stream
from mindspeed_llm.inference.decoding import Decoding
from mindspeed_llm.inference.model import LanguageModel
from mindspeed_llm.inference.prompts import checked_tools
from mindspeed_llm.job.loading import ResolvedModel
from mindspeed_llm.job.prompts import GivenPrompt, tokens_of

# Results are printed after this many batches for each stage of each copy, so that a long file shows progress.
_BATCHES_AT_A_TIME = 16
_USE_CHAT = (
    "`generate` leaves out the chat template. To ask it something, use `mindspeed-llm chat` with the same flags."
)


def run(resolved: ResolvedModel) -> None:
    args, by_task, given = resolved.arguments.args, resolved.request.decodings, resolved.request.prompts
    if args.chat and resolved.prompts.chat_encoder.has_default_template:
        console.note("the tokenizer has no chat template, so the default one of `finetune` is used.")
    if resolved.terminators and not args.chat:
        console.note(f"this model was fine-tuned on chats, and {_USE_CHAT}")
    rows = [tokens_of(resolved.prompts, each, args) for each in given]
    model, empty = resolved.build(), 0
    for task, decoding in by_task.items():
        if len(by_task) > 1:
            console.note(f"--task {task}")
        if not given or (task == "chat" and len(by_task) > 1):
            tools = checked_tools(args.tools, "--tools")
            chat.run(model, decoding, args.system, tools, as_json=args.json, remembered=args.history_turns)
        else:
            empty += _answer(model, given, rows, decoding, args)
    # An exported model does not say what it was trained on.
    if empty and getattr(model.tokenizer, "chat_template", None) and not (args.chat or resolved.terminators):
        console.note(f"the model wrote nothing for {empty} prompt(s). It may be a chat model, and {_USE_CHAT}")


def _answer(
    model: LanguageModel, prompts: Sequence[GivenPrompt], rows: list[list[int]], decoding: Decoding, args: Namespace
) -> int:
    """Returns how many answers were empty."""
    size = _BATCHES_AT_A_TIME * model.batch_size * model.pipeline.depth * model.pipeline.ranks.copies
    is_streamed, empty = len(rows) == 1 and not args.json, 0
    for first in range(0, len(rows), size):
        own, on_text = prompts[first : first + size], stream if is_streamed else None
        tools = [each.tools for each in own]
        results = model.continue_tokens(
            rows[first : first + size], decoding, is_chat=args.chat, tools=tools, first=first, on_text=on_text
        )
        for each, result in zip(own, results, strict=True):
            print_reply(each.prompt, result, as_json=args.json, is_streamed=is_streamed, has_tools=bool(each.tools))
            empty += not result.text.strip()
    return empty
