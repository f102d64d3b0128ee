"""Run a model on the emulator, a simulator or a board, and print its answers or write its results.
With neither -o nor --top, a Hugging Face model answers as its task calls for: with labels,
entities, words for a mask, a span, a transcript, boxes or masks."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matloom.support.errors import MatloomError, RangeError
from matloom.support.files import check_output, replacing

from . import options, tables
from .output import note, progress, show, without_controls

if TYPE_CHECKING:
    from matloom.data.description import Description
    from matloom.data.samples import GivenTexts
    from matloom.data.tables.file import TableFile
    from matloom.pipelines.answering import AnswerRun
    from matloom.spec.model.bundle import Bundle
    from matloom.tasks.run import Answers, FileRun

    from .totals import CommandTotals

#: The classes that are printed unless the user says, as in transformers: of a text, and of others.
_TOP_OF_TEXTS, _TOP = 1, 5
_EMBEDDING = "sentence_embedding"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_bundle_or_name(parser)
    source = parser.add_argument(
        "input", metavar="[INPUT]", help=f"{options.DATA_FORMATS}; or - for standard input"
    )
    # With nargs="?", older versions of argparse miss an input that follows a flag.
    source.required = False
    parser.add_argument(
        "--text",
        action="append",
        default=[],
        help="a text to answer, in place of INPUT; may be repeated. A tab parts the two texts of "
        "a pair. A model for questions, or a cross-encoder, also takes them as two --text.",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=options.file_path,
        metavar="FILE",
        help="the file to write: .npy or .npz, .csv for a spreadsheet, or .png or .jpg to draw the "
        "answers on the picture",
    )
    parser.add_argument(
        "--top", type=options.positive, metavar="N", help="print each sample's N best answers"
    )
    parser.add_argument(
        "--classes",
        action="extend",
        nargs="+",
        default=[],
        metavar="CLASS",
        help="classes of your own, for a model of entailment to choose among",
    )
    parser.add_argument(
        "--select",
        metavar="NAME",
        help="the output to take (default: all for a .npz file, else the first)",
    )
    parser.add_argument(
        "--score",
        choices=("probability", "logit"),
        help="what a classifier's single output is (default: as its last operator shows)",
    )
    tables.add_arguments(parser)
    options.add_device(parser, "emu")
    options.add_out_of_range(parser)
    options.add_trust(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from matloom.data.description import Description
    from matloom.tasks.bundles import bundle_of

    from . import given

    given.check_one_source(args)
    if args.output:
        check_output(args.output, args.bundle, args.arch, args.input)
    bundle = bundle_of(args.bundle, trust=args.trust, note=note)
    description = Description.from_metadata(bundle.metadata)
    with given.samples_of(args, description) as data:
        picture = _picture_to_draw_on(data, description) if _draws(args) else None
        if task := _task(args, bundle, description):
            _answer(args, bundle, task, data, picture)
        elif (args.top or args.output) and picture is None:
            _compute(args, bundle, data)
        else:
            _answer_plainly(args, bundle, description, data, picture)


def _suffix(path: Path | str | None) -> str | None:
    return None if path is None else Path(path).suffix.lower()


def _draws(args: argparse.Namespace) -> bool:
    from matloom.pipelines import drawing

    return _suffix(args.output) in drawing.SUFFIXES


def _picture_to_draw_on(data: "TableFile | GivenTexts", description: "Description") -> Any:
    from matloom.data import pictures
    from matloom.data.samples import GivenTexts
    from matloom.pipelines.answering import picture_files

    takes_pictures = not (
        isinstance(data, GivenTexts) or description.tokenizer or description.sound
    )
    files = picture_files(Path(str(data))) if takes_pictures else []
    if len(files) != 1:
        raise MatloomError(
            "-o names a picture, on which the answers for one picture are drawn. Give one picture "
            "as the input, or write a .csv, .npy or .npz file."
        )
    return pictures.opened(files[0])


def _task(args: argparse.Namespace, bundle: "Bundle", description: "Description") -> str | None:
    """Return the task whose pipeline is to answer, unless the user gives or wants arrays."""
    from matloom.data.samples import ARRAY_SUFFIXES
    from matloom.pipelines.answering import answered_task

    wants_answers = _suffix(args.output) in (None, ".csv") or _draws(args)
    if wants_answers and not (args.select or _suffix(args.input) in ARRAY_SUFFIXES):
        return answered_task(bundle, description, bool(args.classes))
    if args.classes:
        raise MatloomError("--classes takes texts, and gives answers. Print them, or write a .csv.")
    return None


def _answer(
    args: argparse.Namespace,
    bundle: "Bundle",
    task: str,
    data: "TableFile | GivenTexts",
    picture: Any,
) -> None:
    from matloom.pipelines.answering import AnswerRun, OnlyNumbers

    try:
        job = AnswerRun(bundle, task, data, args.top, args.classes)
    except OnlyNumbers:
        if args.classes or not (args.output or args.top):
            raise
        return _compute(args, bundle, data)
    found, totals = _on_a_core(args, bundle, job)
    _give(args, found.names, found.answers, picture, totals, _wrong(job, found.wrong))


def _answer_plainly(
    args: argparse.Namespace,
    bundle: "Bundle",
    description: "Description",
    data: "TableFile | GivenTexts",
    picture: Any,
) -> None:
    """Give classes or an embedding. These need no pipeline, whose import alone takes seconds."""
    from matloom.spec.model.graph import named_outputs
    from matloom.tasks.run import FileRun

    top, select = args.top, args.select
    if description.labels and not top:
        top = _TOP_OF_TEXTS if description.tokenizer else _TOP
    elif (
        not top
        and select in (None, _EMBEDDING)
        and _EMBEDDING in dict(named_outputs(bundle.outputs))
    ):
        select = _EMBEDDING
    elif description.generation is not None:
        raise MatloomError("This model writes text. Use `matloom generate`, or -o for its logits.")
    elif not top:
        raise MatloomError("Say what to do with the results: -o out.npy, -o out.csv or --top N.")
    job = FileRun(bundle, data, None, top=top, select=select, score=args.score, trust=args.trust)
    results, totals = _on_a_core(args, bundle, job)
    answers = results.top or [[{"embedding": row}] for row in results.outputs[_EMBEDDING]]
    figures = _wrong(job, results.wrong) | ({"top": results.top} if top else {})
    _give(args, results.names, answers, picture, totals, figures)


def _give(
    args: argparse.Namespace,
    names: Sequence[str],
    answers: list[list[dict[str, Any]]],
    picture: Any,
    totals: "CommandTotals",
    figures: dict[str, Any],
) -> None:
    """Only the answers go to standard output, so that another program can read them."""
    from matloom.host import spreadsheet
    from matloom.pipelines.drawing import draw

    from . import findings

    if picture is not None:
        draw(picture, answers[0], args.output)
    elif args.output:
        rows = list(findings.as_rows(names, answers))
        spreadsheet.check_size(len(rows) - 1)
        with replacing(args.output) as draft:
            spreadsheet.write_csv(draft, rows)
    plain = [list(map(findings.plain, found)) for found in answers]
    figures = totals.figures() | {"names": list(names), "answers": plain} | figures
    show(args, figures, findings.as_lines(names, answers))
    note(totals.sentence() + (f" Wrote {args.output}." if args.output else ""))


def _compute(args: argparse.Namespace, bundle: "Bundle", data: "TableFile | GivenTexts") -> None:
    """Write the outputs themselves, or rank their values."""
    from matloom.tasks.run import FileRun

    choices = {"top": args.top, "select": args.select, "score": args.score, "trust": args.trust}
    job = FileRun(bundle, data, args.output, **choices)
    if job.left_out:
        taker = f"A {args.output.suffix} file holds" if args.output else "--top ranks"
        note(
            f"{taker} one output, so {', '.join(job.left_out)} will be left out. Write a .npz file "
            "for all, or choose with --select."
        )
    answers, totals = _on_a_core(args, bundle, job)
    figures, text = _report(args, answers, are_files=job.dataset.kind in ("pictures", "sound"))
    show(args, totals.figures() | figures | _wrong(job, answers.wrong), totals.table(), *text)


def _on_a_core(
    args: argparse.Namespace, bundle: "Bundle", job: "FileRun | AnswerRun"
) -> tuple[Any, "CommandTotals"]:
    from matloom.tasks.cores import FittedNet

    from .totals import CommandTotals

    def work(net: Any) -> Any:
        with progress("samples", job.samples, "") as bar:
            return job.run(net, bar.update)

    def totals() -> CommandTotals:
        total = CommandTotals(args.on, fitted.net.arch)
        total.add(job.stats)
        return total

    with FittedNet(bundle, args.on, args.arch, **options.of_loading(args)) as fitted:
        try:
            return fitted.do(work), totals()
        except RangeError as error:
            if args.json:
                show(args, totals().figures() | _wrong(job, error.samples))
            raise


def _wrong(job: "FileRun | AnswerRun", samples: list[int]) -> dict[str, Any]:
    return {"wrong_samples": samples, "wrong_places": list(map(job.place, samples))}


def _report(
    args: argparse.Namespace, answers: "Answers", are_files: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the answers as figures for JSON, and as paragraphs."""
    from . import findings

    figures: dict[str, Any] = {"outputs": answers.shapes}
    text: list[str] = []
    is_table = _suffix(args.output) == ".csv"
    if args.json and (args.top or is_table or are_files):
        figures["names"] = list(answers.names)
    if answers.top is not None:
        figures["top"] = answers.top
        text = [findings.as_lines(answers.names, answers.top)] if answers.top else []
    elif are_files and not is_table:
        lines = ["The samples are, in order:"]
        lines += [f"{row:6}  {name}" for row, name in enumerate(answers.names)]
        text = ["\n".join(without_controls(line.replace("\n", " ")) for line in lines)]
    if args.output:
        written = ", ".join(f"{name} {shape}" for name, shape in answers.shapes.items())
        text.append(f"Wrote {written} to {args.output}.")
    return figures, text
