"""The chat template that a bundle carries: it turns a conversation into a model's prompt."""

import importlib
import json
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from matloom.support.errors import MatloomError

from .arrays import Array
from .text import Tokenizer

#: A real template takes milliseconds. The rest is for starting Python on a busy computer.
_MOST_SECONDS = 20
#: So many turns of calibration text are also shown to the model as conversations.
_CALIBRATED_TURNS = 8
#: Those turns are cut to this many tokens.
_TURN_TOKENS = 32

Message = Mapping[str, Any]


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template from a model's folder. It is a stranger's code, so it runs in a sandbox."""

    source: str
    #: The tokenizer's special tokens, such as `eos_token`, which the template may use.
    variables: Mapping[str, Any]

    def render(
        self, conversations: Sequence[Sequence[Message]], tools: Sequence[Any] | None = None
    ) -> list[str]:
        """Return the prompt of each conversation, up to the start of the assistant's next turn."""
        with closing(TemplateProcess(self)) as process:
            return process.render(conversations, tools)


class TemplateProcess:
    """Renders a template in a process of its own, which can be stopped whatever it loops over.

    Starting the process takes far longer than a conversation does, so it is kept until `close`.
    Threads take turns.
    """

    def __init__(self, template: ChatTemplate) -> None:
        importlib.import_module("jinja2")  # so that the commands can name the missing package
        self._template = asdict(template)
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.RLock()

    def render(
        self, conversations: Sequence[Sequence[Message]], tools: Sequence[Any] | None = None
    ) -> list[str]:
        """Do what `ChatTemplate.render` does."""
        try:
            given = {"conversations": conversations, "tools": tools}
            job = json.dumps(self._template | given, default=dict)
        except (TypeError, ValueError) as error:
            raise MatloomError(f"A message must hold only text and numbers: {error}.") from error
        with self._lock:
            try:
                reply = self._ask(job)
            except BaseException:
                self.close()  # Its next line might answer this job, and not the next.
                raise
        if "error" in reply:
            raise _failure(reply["error"][:300])
        return [str(prompt) for prompt in reply["prompts"]]

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                process.kill()
                process.communicate()

    def _ask(self, job: str) -> Any:
        process = self._running_process()
        assert process.stdin and process.stdout
        deadline = time.monotonic() + _MOST_SECONDS
        timer = threading.Timer(_MOST_SECONDS, process.kill)
        timer.start()
        try:
            print(job, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())
        except (OSError, ValueError) as error:
            is_late = time.monotonic() >= deadline
            cause = f"it ran for over {_MOST_SECONDS} seconds" if is_late else "it was stopped"
            raise _failure(cause) from error
        finally:
            timer.cancel()

    def _running_process(self) -> "subprocess.Popen[str]":
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", str(Path(__file__).with_name("chat_sandbox.py"))]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8"
            )
        return self._process


def checked_message(message: Any) -> Message:
    """Return a message with any text as one string, which is what every template takes."""
    if not (isinstance(message, Mapping) and "role" in message):
        raise _not_a_message(message)
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return message  # Some templates write the calls only if the content is None.
    if isinstance(content, list | tuple):
        return {**message, "content": "".join(map(_text_of_part, content))}
    # A tool's result may be any JSON, which the template writes out.
    if isinstance(content, str) or (message["role"] == "tool" and content is not None):
        return message
    raise _not_a_message(message)


def _not_a_message(message: Any) -> MatloomError:
    return MatloomError(
        f'A message is a dict with a "role" and a "content" of text, not {message!r:.80}.'
    )


def _text_of_part(part: Any) -> str:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    if not (is_text and isinstance(part.get("text"), str)):
        raise MatloomError(
            'The model reads only text, so each part of a message must be {"type": "text", '
            f'"text": TEXT}}, not {part!r:.80}.'
        )
    return str(part["text"])


def checked_tools(tools: Any) -> list[Any] | None:
    if tools is None:
        return None
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise MatloomError(
            f"tools must be a list of JSON schemas, each a dict, not {tools!r:.80}. "
            "transformers.utils.get_json_schema makes one of a function."
        )
    return list(tools) or None


def _failure(cause: str) -> MatloomError:
    return MatloomError(
        f"The model's chat template cannot render this conversation: {cause.rstrip('.')}. Check "
        "the roles and their order, or give the model a plain prompt."
    )


def as_conversations(
    texts: Mapping[str, Array], tokenizer: Tokenizer | None, template: ChatTemplate | None
) -> list[dict[str, Array]]:
    """Return a batch of some calibration texts as turns of a chat, if the model has a template.

    A template's own tokens can have far larger activations than any word has.
    """
    if not (template and tokenizer and tokenizer.reads_text):
        return []
    ids = texts["input_ids"]
    shown = texts.get("attention_mask", np.ones_like(ids)) != 0
    rows = np.linspace(0, len(ids) - 1, _CALIBRATED_TURNS).astype(int)
    turns = [tokenizer.text(ids[row][shown[row]][:_TURN_TOKENS].tolist()) for row in rows]
    asked = [[{"role": "user", "content": turn}] for turn in turns[0::2]]
    try:
        prompts = template.render(asked)
    except MatloomError:
        return []  # A chat will say what is wrong with the template.
    whole = [prompt + answer for prompt, answer in zip(prompts, turns[1::2], strict=True)]
    return [tokenizer.pad(tokenizer.rows(whole, marks=False))]
