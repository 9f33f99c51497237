"""A conversation in the terminal."""

import contextlib
import logging
import sys
from dataclasses import replace

from rich.console import Console
from rich.live import Live

from diffusionlm.cli.display import for_stdout, frame_of
from diffusionlm.cli.options import ChatOptions
from diffusionlm.decoding.row import Completion
from diffusionlm.errors import InputError
from diffusionlm.families.base import FixedCanvas
from diffusionlm.language_model import LanguageModel

log = logging.getLogger(__name__)

_NEW_TOKENS = 512


def converse(model: LanguageModel, options: ChatOptions) -> None:
    """Answers go to standard output, and all else to standard error. Ctrl-C drops the answer in progress."""
    if not model.tokenizer.hf.chat_template:
        raise InputError(f"{options.model} has no chat template; use sample, or fine-tune it on conversations")
    if not isinstance(model.family, FixedCanvas):  # those pay for the whole canvas, so they keep their own default
        options = replace(options, max_new_tokens=options.max_new_tokens or max(_NEW_TOKENS, options.min_new_tokens))
    model.engine(options)  # refuse bad options before the user types
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives input() line editing
    opening = [{"role": "system", "content": options.system}] if options.system else []
    messages = opening
    while (line := _ask()) != "/quit":
        if line == "/new":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                completion = _answer(model, asked, options)
            except InputError as error:
                log.error("%s. /new starts again", error)
                continue
            except KeyboardInterrupt:
                continue
            print(for_stdout(completion.text), flush=True)
            if completion.finish_reason == "length":
                log.info("(cut off at max_new_tokens)")
            messages = [*asked, {"role": "assistant", "content": completion.text}]


def _ask() -> str:
    try:
        line = input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")
    except EOFError:
        return "/quit"
    return line.encode(errors="replace").decode().strip()


def _answer(model: LanguageModel, messages: list[dict[str, str]], options: ChatOptions) -> Completion:
    console = Console(stderr=True)
    with (
        Live(console=console, transient=True, redirect_stdout=False)
        if console.is_terminal
        else contextlib.nullcontext() as live
    ):
        for update in model.updates(messages, options):
            if live:
                live.update(frame_of(model, "", update))
    assert update.completion is not None
    return update.completion
