"""Reaching a Hugging Face model's files through transformers, whose failures become ours."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matloom.data.limits import reading
from matloom.support.errors import MatloomError

#: transformers imports torchao if it is installed, and these then report on its GPU kernels.
_CHATTY_LOGGERS = ("torchao", "torch.utils._pytree")


def library(purpose: str) -> Any:
    """Return the transformers package."""
    try:
        import transformers
    except ImportError as error:
        raise MatloomError(
            f"{purpose} needs the transformers package: `pip install transformers`."
        ) from error
    return transformers


def find_file(name: str, file: str) -> Path | None:
    """Return the path of one of the model's files, if it has that file."""
    from transformers.utils import cached_file

    try:
        path = cached_file(name, file)
    except OSError:
        return None
    return Path(path) if path else None


def read_json(name: str, file: str) -> Any:
    """Return the content of one of the model's files, which is empty if it has no such file."""
    if (path := find_file(name, file)) is None:
        return {}
    with reading(path, "JSON"):
        return json.loads(path.read_bytes())


def whole_message(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".")


@contextmanager
def quietly(name: str) -> Iterator[None]:
    """Silence the library's reports, and turn its failures into ours."""
    with silenced():
        try:
            yield
        except MatloomError:
            raise
        except Exception as error:
            raise _failure(name, error) from error


@contextmanager
def silenced() -> Iterator[None]:
    from transformers.utils import logging as log

    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    if bars and sys.stderr.isatty():
        from huggingface_hub.utils import enable_progress_bars

        enable_progress_bars()  # A download can take minutes.
    levels = {each: each.level for each in map(logging.getLogger, _CHATTY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def _failure(name: str, error: Exception) -> MatloomError:
    cause = whole_message(error)
    if "trust_remote_code" in cause:
        return MatloomError(f"{name} brings its own Python code. If you trust it, pass --trust.")
    if isinstance(error, ImportError):
        # transformers hides why a package that is there fails to import.
        deeper = f" ({whole_message(error.__cause__)})" if error.__cause__ else ""
        return MatloomError(
            f"hf:{name} needs a package that is missing or broken. {cause}{deeper}."
        )
    remedy = "Check that transformers itself loads it, with from_pretrained."
    if isinstance(error, OSError) and not Path(name).is_dir():
        remedy = "Check the name and the network, or give a folder that save_pretrained wrote."
    return MatloomError(f"Cannot load hf:{name} ({type(error).__name__}: {cause}). {remedy}")
