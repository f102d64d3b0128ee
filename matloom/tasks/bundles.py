"""A bundle from whatever a user gives as a model: a bundle, its file, or a name to export once."""

import os
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from matloom.data.limits import PathLike
from matloom.data.pretrained import split_reference
from matloom.spec.model import bundle as bundle_file
from matloom.spec.model.bundle import Bundle
from matloom.support.cache import Ingredient, cached
from matloom.support.errors import MatloomError

HUB_PREFIX = "hf:"
_FILE = "model.loom"
#: Every whole model on the hub has one of these files.
_FIRST_FILES = ("config.json", "modules.json")
#: An adapter's base model lies elsewhere and can change unseen, so an adapter is never cached.
_ADAPTER_FILE = "adapter_config.json"
#: The packages whose code decides what a bundle holds.
_EXPORTING = ("matloom.export", "matloom.spec", "matloom.data", "matloom.reference")


def bundle_of(
    model: Bundle | PathLike,
    *,
    trust: bool = False,
    note: Callable[[str], object] | None = None,
    **options: Any,
) -> Bundle:
    """Return a bundle as it is, load a file, or export "hf:NAME" unless the cache has it.

    It is exported again once the model's files or matloom's exporter have changed. `options` are
    further keywords of `export_model`, and `note` is told if there is an export to wait for.
    """
    if isinstance(model, Bundle):
        return model
    if not isinstance(model, str | os.PathLike):
        raise MatloomError(
            f"A model is a bundle, its path or hf:NAME, not {type(model).__name__}. Get a bundle "
            "from matloom.export_model."
        )
    given = os.fspath(model)
    if not given.startswith(HUB_PREFIX):
        return _load(given)

    def export() -> Bundle:
        if note:
            note(f"Exporting {given}. This is done once, and may take some minutes.")
        from .export import export_model

        return export_model(given, trust=trust, **options)

    name, head = split_reference(given.removeprefix(HUB_PREFIX))
    version = list(_folder_version(Path(name))) if os.path.isdir(name) else _hub_version(name)
    if not version:
        return export()  # which says what is wrong with the name, if anything is
    ingredients = [*version, head, repr(sorted(options.items())), *_exporter_version()]
    folder = cached("bundles", ingredients, lambda draft: export().save(draft / _FILE))
    return bundle_file.load(folder / _FILE)


def _load(path: str) -> Bundle:
    is_folder = os.path.isfile(os.path.join(path, _FIRST_FILES[0]))
    is_name = path.count("/") == 1 and not os.path.exists(os.path.dirname(path) or path)
    if is_folder or (is_name and not path.endswith(".loom")):
        raise MatloomError(f"{path} is not a bundle. For a Hugging Face model, write hf:{path}.")
    return bundle_file.load(path)


def _folder_version(folder: Path) -> Iterator[str]:
    """To read the weights would take seconds. Any write to a file changes its ctime."""
    if any(folder.rglob(_ADAPTER_FILE)):
        return
    yield str(folder.resolve())
    for path in sorted(folder.rglob("*")):
        inside = path.relative_to(folder)
        if path.is_file() and not inside.parts[0].startswith("."):
            status = path.stat()
            yield f"{inside} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hub_version(name: str) -> list[str]:
    """Return the commit that transformers would load: the newest, or offline the last fetched."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise MatloomError(
            "An hf: model needs transformers and more: `pip install 'matloom[hf]'`."
        ) from error
    for file in _FIRST_FILES:
        try:
            snapshot = Path(hf_hub_download(name, file)).parent
        except Exception:  # The library's errors have no common base.
            continue
        # An export fetches any adapter's config, so from then on it lies in the snapshot.
        return [] if (snapshot / _ADAPTER_FILE).exists() else [name, snapshot.name]
    return []


def _exporter_version() -> Iterator[Ingredient]:
    yield Path(__file__).with_name("export.py")
    for package in _EXPORTING:
        spec = find_spec(package)
        assert spec and spec.origin
        files = Path(spec.origin).parent.rglob("*.*")
        yield from sorted(path for path in files if "__pycache__" not in path.parts)
