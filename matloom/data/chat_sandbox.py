"""A program that renders a chat template, with the names that transformers gives templates.

Each line that it reads is JSON, with a template and conversations. It answers with a line of JSON,
which has the prompts or an error.
"""

import contextlib
import functools
import json
import signal
import sys
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MOST_BYTES = 1 << 30
_MOST_CHARACTERS = 1 << 24


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it changes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _as_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    allowed = {key: layout[key] for key in ("indent", "separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(source)


def _render(job: dict[str, Any]) -> list[str]:
    template = _compiled(job["source"])
    variables = job["variables"] | {"add_generation_prompt": True, "documents": None}
    variables["tools"] = job["tools"]
    prompts = [template.render(variables, messages=each) for each in job["conversations"]]
    if max(map(len, prompts)) > _MOST_CHARACTERS:
        _refuse(f"it writes over {_MOST_CHARACTERS:,} characters")
    return prompts


def _reply(line: str) -> dict[str, Any]:
    try:
        return {"prompts": _render(json.loads(line))}
    except Exception as error:  # A template can raise anything.
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    with contextlib.suppress(ImportError, ValueError):  # Not every system has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program that started this one.
    for line in sys.stdin:
        print(json.dumps(_reply(line)), flush=True)
