"""Continue a prompt, chat, translate or transcribe, and print the text as it comes."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matloom
from matloom.data import subtitles
from matloom.support.errors import MatloomError
from matloom.support.files import check_output, replacing

from . import options, tables
from .output import note, progress, show, without_controls

if TYPE_CHECKING:
    from matloom.tasks.cores import FittedNet
    from matloom.tasks.generate_options import Options
    from matloom.tasks.prompts import Prompt, PromptReader


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_bundle_or_name(parser)
    prompt = parser.add_argument(
        "prompt", metavar="[PROMPT]", help="the text to continue, to answer or to translate"
    )
    # With nargs="?", older versions of argparse miss a prompt that follows a flag.
    prompt.required = False
    parser.add_argument(
        "--chat",
        action="store_true",
        help="answer through the model's chat template; with no prompt, hold a conversation",
    )
    parser.add_argument("--system", metavar="TEXT", help="chat, after this system message")
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="several prompts, one on each line, at once"
    )
    parser.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help="the encoder's input, such as a recording, or a folder of them",
    )
    parser.add_argument(
        "--tokens",
        type=options.positive,
        help="most tokens to add (default: 32; for a chat or an encoder-decoder model, 256)",
    )
    parser.add_argument("--temperature", type=float, help="above 0 to sample (default: 0, greedy)")
    parser.add_argument(
        "--top-k",
        type=options.positive,
        help="tokens to sample from (default: the model's own, or 40)",
    )
    parser.add_argument(
        "--top-p", type=float, help="of those, the fewest whose probabilities add up to this"
    )
    parser.add_argument(
        "--repetition-penalty", type=float, help="above 1 to lower tokens that the text has already"
    )
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument(
        "--beams",
        type=options.positive,
        metavar="N",
        help="follow this many continuations, and keep the best (default: the model's own, or 1)",
    )
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="end before this text; may be repeated"
    )
    parser.add_argument(
        "--no-drafts", action="store_true", help="check no guesses; the text is the same"
    )
    parser.add_argument(
        "--no-cache", action="store_true", help="compute the whole text again for each token"
    )
    speech = parser.add_argument_group("speech, with Whisper")
    speech.add_argument("--language", help="such as fr or french (default: the model finds it)")
    speech.add_argument("--task", choices=("transcribe", "translate"), help="translate to English")
    speech.add_argument(
        "--timestamps", action="store_true", default=None, help="print each segment with its times"
    )
    speech.add_argument(
        "-o",
        "--output",
        type=options.file_path,
        metavar="FILE",
        help="also write the segments as subtitles, to a .srt or .vtt file",
    )
    tables.add_arguments(parser)
    options.add_device(parser, "emu")
    options.add_out_of_range(parser)
    options.add_trust(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from dataclasses import asdict

    from matloom.tasks.bundles import bundle_of
    from matloom.tasks.cores import FittedNet
    from matloom.tasks.prompts import PromptReader, count_answers

    args.chat = args.chat or args.system is not None
    choices = _options(args)
    bundle = bundle_of(args.bundle, trust=args.trust, note=note)
    # Check before an upload, which can take minutes.
    reader = PromptReader(bundle, trust=args.trust)
    prompts = _prompts(args, reader)
    if prompts:
        choices.request(reader, prompts[0], 0)
    _check_subtitles(args, prompts)
    _give_hints(args, reader)
    with FittedNet(bundle, args.on, args.arch, **options.of_loading(args)) as fitted:
        if prompts is None:
            figures = _converse(args, fitted, reader, choices)
        elif args.prompts or count_answers(prompts) > 1 or (args.input and args.input.is_dir()):
            figures = fitted.do(lambda net: _several(args, net, reader, prompts, choices))
        else:
            if not (args.json or args.chat or reader.model.source):
                print(args.prompt, end="", flush=True)
            figures = _one(args, fitted, reader, prompts, choices)
    if args.json:
        show(args, figures | asdict(fitted.net.stats))


def _options(args: argparse.Namespace) -> "Options":
    from matloom.tasks.generate_options import Options

    return Options(
        temperature=args.temperature or 0.0,
        top_k=args.top_k,
        top_p=args.top_p,
        repetition_penalty=args.repetition_penalty,
        seed=args.seed,
        cache=not args.no_cache,
        stop=args.stop,
        num_beams=args.beams,
        drafts=not args.no_drafts,
        language=args.language,
        task=args.task,
        timestamps=True if args.output else args.timestamps,
    )


def _prompts(args: argparse.Namespace, reader: "PromptReader") -> "list[Prompt] | None":
    """Return None for a conversation, whose prompts are still to come."""
    given = [each for each in (args.prompt, args.prompts, args.input) if each is not None]
    if len(given) > 1 or not (given or args.chat):
        raise MatloomError("Give one of a PROMPT, --prompts FILE and --input FILE, or else --chat.")
    if args.chat:
        reader.check_chat()
    if args.input or not given:
        return reader.read(tables.data_file(args, args.input), args.tokens) if given else None
    prompts = tables.data_file(args, args.prompts) if args.prompts else [args.prompt]
    return reader.read_all(prompts, args.tokens, args.chat, args.system)


def _check_subtitles(args: argparse.Namespace, prompts: "list[Prompt] | None") -> None:
    if args.output is None:
        return
    if args.output.suffix.lower() not in subtitles.FORMATS:
        raise MatloomError(f"{args.output} is not a file of subtitles. End it in .srt or .vtt.")
    if not (args.input and len(prompts or ()) == 1) or args.input.is_dir():
        raise MatloomError("A file of subtitles is for one recording. Give that with --input.")
    check_output(args.output, args.input, args.bundle)


def _timed_lines(segments: Sequence[subtitles.Cue]) -> str:
    return "".join(f"[{subtitles.times_of(each)}] {each.text.strip()}\n" for each in segments)


def _give_hints(args: argparse.Namespace, reader: "PromptReader") -> None:
    if args.temperature is None and reader.settings and reader.settings.do_sample:
        note(
            "Taking the best token each time. The model's generation_config.json sets do_sample: "
            f"to sample as it does, pass --temperature {reader.settings.temperature:g}."
        )
    elif (args.top_p or args.top_k) and not args.temperature:
        option = "--top-p" if args.top_p else "--top-k"
        note(f"warning: {option} has no effect unless --temperature is above 0.")


def _one(
    args: argparse.Namespace,
    fitted: "FittedNet",
    reader: "PromptReader",
    prompts: "list[Prompt]",
    choices: "Options",
) -> dict[str, Any]:
    """Print one text as it comes."""
    from matloom.tasks.generate import Generation, TokenStream

    def begin(net: matloom.Net) -> tuple[TokenStream, list[Any]]:
        """By the first piece, the core has shown that it has room for the text."""
        stream = TokenStream(Generation(net, reader, prompts, choices))
        return stream, list(islice(stream, 1))

    (stream, first), text = fitted.do(begin), ""
    is_timed, printed = choices.wants_timestamps(reader), 0
    for piece in chain(first, stream):
        piece = piece if isinstance(piece, str) else f" {piece}"
        shown = piece.lstrip() if reader.model.source and not text else piece
        if is_timed:
            shown, printed = _timed_lines(stream.segments[printed:]), len(stream.segments)
        if not args.json:
            print(without_controls(shown), end="", flush=True)
        text += piece
    if args.output:
        with replacing(args.output) as file:
            write = subtitles.FORMATS[args.output.suffix.lower()]
            file.write_text(write(stream.segments), encoding="utf-8")
    if not args.json:
        print(end="" if is_timed else "\n", flush=True)
        _say_why_it_stopped(
            stream.stop_reason, stream.tokens, briefly=args.chat and not args.prompt
        )
    figures = {"text": text, "tokens": stream.tokens, "stop_reason": stream.stop_reason}
    if is_timed:
        figures["segments"] = [segment._asdict() for segment in stream.segments]
    return figures


def _several(
    args: argparse.Namespace,
    net: matloom.Net,
    reader: "PromptReader",
    prompts: "list[Prompt]",
    choices: "Options",
) -> dict[str, Any]:
    """Print the texts in the order of their prompts, once all have stopped."""
    from matloom.tasks.generate import Generation

    generation = Generation(net, reader, prompts, choices)
    with progress("tokens", unit="") as bar:
        results = generation.complete(lambda tokens: bar.update(tokens - bar.n))
    texts, is_timed = [str(result.text) for result in results], choices.wants_timestamps(reader)
    if not args.json:
        for number, (result, text) in enumerate(zip(results, texts, strict=True), 1):
            label = f"{result.name}:" if result.name else f"{number}."
            said = "\n" + _timed_lines(result.segments) if is_timed else f" {text.strip()}"
            print(without_controls(label + said))
        _say_why_it_stopped(generation.stop_reason, generation.tokens)
    figures = {"texts": texts, "tokens": generation.tokens, "stop_reason": generation.stop_reason}
    if is_timed:
        figures["segments"] = [[each._asdict() for each in result.segments] for result in results]
    if args.input:
        figures["names"] = [result.name for result in results]
    return figures | {"stop_reasons": [result.stop_reason for result in results]}


def _converse(
    args: argparse.Namespace, fitted: "FittedNet", reader: "PromptReader", choices: "Options"
) -> dict[str, Any]:
    from matloom.tasks.prompts import message, opening

    messages, answers = opening(args.system), []
    for line in _typed_lines():
        messages.append(message("user", line))
        prompts = reader.conversations([messages], args.tokens)
        answers.append(_one(args, fitted, reader, prompts, choices))
        messages.append(message("assistant", answers[-1]["text"]))
    last = answers[-1] if answers else {"text": "", "stop_reason": None}
    tokens = sum(answer["tokens"] for answer in answers)
    return last | {"texts": [answer["text"] for answer in answers], "tokens": tokens}


def _typed_lines() -> Iterator[str]:
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        note("Type a message, and press Enter. Ctrl-D ends the conversation.")
    while True:
        if at_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _say_why_it_stopped(reason: str | None, tokens: int, briefly: bool = False) -> None:
    from matloom.host.generate.sampling import LENGTH

    count = f"{tokens:,} token{'s' * (tokens != 1)}"
    if reason == LENGTH:
        note(f"Stopped at the limit, after {count}. For more, raise --tokens.")
    elif not briefly:
        note(f"The model stopped by itself, after {count}.")
