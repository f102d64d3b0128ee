"""Where `run` gets its samples: a file or a folder, --text, or standard input."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from matloom.data.description import Description
from matloom.data.samples import GivenTexts
from matloom.data.tables.file import TableFile
from matloom.data.text import Sample
from matloom.support.errors import MatloomError
from matloom.support.text_table import size_text

from . import tables
from .output import note

STANDARD_INPUT = "-"
#: The tasks whose answers are places in one text.
_OF_ONE_TEXT = ("token-classification", "fill-mask")
#: The most that is read from a pipe, which may have no end.
_MOST_PIPED_BYTES, _BLOCK_BYTES = 1 << 30, 1 << 20


def check_one_source(args: argparse.Namespace) -> None:
    """Refuse what is wrong with the input whatever the model, whose export may take minutes."""
    if (args.input is None) == (not args.text):
        raise MatloomError("Give one of an INPUT, --text TEXT, and - for standard input.")
    if args.input not in (None, STANDARD_INPUT) and not Path(args.input).exists():
        hint = " For a text, write --text before it." * (not Path(args.input).suffix[1:].isalnum())
        raise MatloomError(f"There is no file {args.input!s:.200}. Check the path.{hint}")
    if any(not text.strip() for text in args.text):
        raise MatloomError("A --text is blank. Give it some words.")


@contextmanager
def samples_of(
    args: argparse.Namespace, description: Description
) -> Iterator[TableFile | GivenTexts]:
    if args.text:
        yield _typed(args.text, description, bool(args.classes))
    elif args.input != STANDARD_INPUT:
        yield tables.data_file(args, args.input)
    else:
        with tempfile.TemporaryDirectory() as folder:
            file = _piped(args, description, Path(folder))
            try:
                yield file
            except MatloomError as error:
                error.args = (str(error).replace(str(file), "standard input"),)
                raise


def _typed(texts: list[str], description: Description, has_classes: bool) -> GivenTexts:
    tokenizer = description.tokenizer
    if not (tokenizer and tokenizer.reads_text):
        reason = f": {description.unkept}" if description.unkept else ""
        raise MatloomError(f"The model takes no text{reason}. Give it a file of its inputs.")
    for text in texts:
        if text.encode(errors="ignore").decode() != text:
            raise MatloomError("A --text is not UTF-8. Put it in a file, and pass --encoding.")
    may_pair = tokenizer.takes_pairs and description.task not in _OF_ONE_TEXT and not has_classes
    needs_pairs = tokenizer.pairs or description.task == "question-answering"
    samples = [_split(text) if may_pair else text for text in texts]
    singles = sum(isinstance(sample, str) for sample in samples)
    if needs_pairs and singles:
        if singles % 2 or singles < len(texts):
            raise MatloomError(
                "The model takes pairs of texts. Give --text twice: first the question or the "
                "query, and then the passage. Or give each --text both, with a tab between them."
            )
        samples = list(zip(texts[0::2], texts[1::2], strict=True))
    elif singles == len(texts) == 2 and may_pair and description.task == "text-classification":
        note("Each --text is answered by itself. For a pair, give one, with a tab between the two.")
    return GivenTexts({f"number {n}": sample for n, sample in enumerate(samples, 1)}, "--text")


def _split(text: str) -> Sample:
    """As in a file, a tab parts the two texts of a pair."""
    first, _, second = text.partition("\t")
    return (first, second) if text.count("\t") == 1 else text


def _piped(args: argparse.Namespace, description: Description, folder: Path) -> TableFile:
    """Copy standard input to a file of the kind that the model takes."""
    reads_text = description.tokenizer and description.tokenizer.reads_text
    is_media = not reads_text and (description.pictures or description.sound)
    path = folder / ("stdin" if is_media else "stdin.txt" if reads_text else "stdin.csv")
    with path.open("wb") as file:
        while block := sys.stdin.buffer.read(_BLOCK_BYTES):
            if file.tell() + len(block) > _MOST_PIPED_BYTES:
                raise MatloomError(
                    f"Standard input has over {size_text(_MOST_PIPED_BYTES)}, which is the limit. "
                    "Save it as a file, and give that."
                )
            file.write(block)
    if not path.stat().st_size:
        raise MatloomError("Standard input is empty. Pipe the samples in, or give their file.")
    table = tables.data_file(args, path)
    # Lines that are piped in have no header, unless the user says so or names their columns.
    is_plain = reads_text and table.header is None and not table.columns
    return replace(table, header=False) if is_plain else table
