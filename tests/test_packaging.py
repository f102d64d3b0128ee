"""matloom as users install it, away from the checkout."""

import json
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
FOLDERS = SETUP["package-dir"]
#: The top-level folders to which matloom/ has links.
LINKED = set(FOLDERS.values()) - {"matloom"}

LOCATE = """
import sys, importlib.util
print(*(importlib.util.find_spec(name).origin for name in sys.argv[1:]), sep="\\n")
"""

WITHOUT_TORCH = """
import sys, numpy, matloom
assert matloom.__file__.startswith(sys.prefix), matloom.__file__
x, results = numpy.load("matloom-demo/digits.npy")[:16], []
for target in sys.argv[1:]:
    with matloom.connect(target) as device:
        results.append(device.load(matloom.load("matloom-demo/digits.loom"))(x))
assert all(y.shape == (16, 10) and y.any() and (y == results[0]).all() for y in results)
assert "torch" not in sys.modules
"""


def run(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


def install(python, *arguments):
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *arguments)


def check_demo(python, folder):
    figures = json.loads(run(python.with_name("matloom"), "demo", "--json", cwd=folder))
    assert figures["accuracy"]["core"] >= figures["accuracy"]["pytorch"] - 0.002 > 0.95
    assert figures["passed"] and figures["cycles"] > 0 and 0 < figures["utilization"] < 1
    assert "module matloom_core" in (folder / "matloom-demo" / "core.v").read_text()
    run(python, "-c", WITHOUT_TORCH, "emu", "sim", cwd=folder)


def copy_of_the_checkout(folder, links):
    """Without `links`, each is a file that holds its target, as core.symlinks=false makes it."""
    ignore = shutil.ignore_patterns("__py*", ".*")
    for name in FOLDERS.values():
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE", "Makefile"):
        shutil.copy(ROOT / name, folder)
    for name in LINKED:
        link = folder / "matloom" / name
        link.unlink()
        if links:
            link.symlink_to(f"../{name}")
        else:
            link.write_text(f"../{name}")
    return folder


def borrowing_environment(folder):
    """It has this one's packages. A folder that a .pth file names brings no editable install."""
    python = environment(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.mark.parametrize("links", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_sdist_and_the_wheel_are_complete_and_run_the_demo(tmp_path, links):
    source = copy_of_the_checkout(tmp_path / "source", links)
    installed_as = {
        path.relative_to(source).as_posix(): "/".join([*package.split("."), *inside.parts])
        for package, folder in FOLDERS.items()
        for path in (source / folder).rglob("*.*")
        if (inside := path.relative_to(source / folder)).parts[0] not in LINKED
        or folder != "matloom"
    }
    # This builds the sdist, and then the wheel from the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source)
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    with tarfile.open(sdist) as archive:
        names = [entry.name.partition("/")[2] for entry in archive if not entry.isdir()]
    assert {name for name in names if name.split("/")[0] in FOLDERS.values()} == set(installed_as)
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert set(names) == set(installed_as.values())
    shutil.rmtree(source)

    python = borrowing_environment(tmp_path / "an environment")
    install(python, "--no-deps", "--no-index", wheel)
    check_demo(python, tmp_path)


def test_the_base_install_has_only_these_dependencies():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", each)[0] for each in needed}
    assert names == {"filelock", "numpy", "platformdirs", "pyserial", "safetensors", "tqdm"}


@pytest.mark.slow
def test_the_readmes_first_command_works_from_a_wheel(tmp_path, monkeypatch):
    """With `-s`, it prints the CPU time of the first run, which exports, and of the second."""
    source = copy_of_the_checkout(tmp_path / "source", links=False)
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", tmp_path, source)
    shutil.rmtree(source)
    python = borrowing_environment(tmp_path / "environment")
    install(python, "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    monkeypatch.setenv("MATLOOM_CACHE", str(tmp_path / "cache"))
    readme = (ROOT / "README.md").read_text()
    command, shown = re.search(r"^\$ matloom (.*)\n([^`$]*)", readme, re.MULTILINE).groups()
    for turn in ("first", "second"):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        answer = run(python.with_name("matloom"), *shlex.split(command), cwd=tmp_path)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"\n{answer}The {turn} run took {seconds:.1f} CPU seconds.")
        assert answer.split()[-1] == shown.split()[-1] == "POSITIVE"
    assert len(list(tmp_path.glob("cache/bundles/*/model.loom"))) == 1


@pytest.fixture
def editable_without_links(tmp_path):
    """Return the Python of an environment, and the checkout that is installed in it."""
    source = copy_of_the_checkout(tmp_path / "a clone", links=False)
    python = borrowing_environment(tmp_path / "an environment")
    install(python, "--no-deps", "--no-index", "--no-build-isolation", "--editable", source)
    return python, source


def test_an_editable_install_finds_every_package_without_links(editable_without_links, tmp_path):
    python, source = editable_without_links
    for folder in (source, tmp_path):  # In the checkout, Python finds `matloom` there first.
        found = run(python, "-c", LOCATE, *SETUP["packages"], cwd=folder).splitlines()
        for package, path in zip(SETUP["packages"], found, strict=True):
            parts = package.split(".")
            home = parts[1:] if parts[1:] and parts[1] in LINKED else parts
            assert Path(path) == source.joinpath(*home, "__init__.py")


@pytest.mark.slow
def test_make_demo_needs_no_links_and_no_verilator(editable_without_links, tmp_path, monkeypatch):
    python, source = editable_without_links
    monkeypatch.setenv("MATLOOM_CACHE", str(tmp_path / "cache"))
    # Make puts this folder's programs first, so a Verilator on PATH is hidden.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "verilator").symlink_to(shutil.which("false"))
    settings = "VENV=", f"PYTHON={python}", f"SIMULATORS={tmp_path}"
    shown = run("sh", "-c", 'make demo "$@" 2>&1', "sh", *settings, cwd=source)
    assert "matloom: Compiling the CXXRTL simulator" in shown and "PASS" in shown


@pytest.mark.slow
def test_installs_from_a_git_url_with_only_the_declared_dependencies(tmp_path):
    # Older releases of pip want a host in the URL.
    url = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
    full, base = environment(tmp_path / "full"), environment(tmp_path / "base")
    run(full, "-m", "ensurepip")
    run("sh", ROOT / "scripts" / "install-torch.sh", full)
    install(full, f"matloom[demo] @ {url}")
    check_demo(full, tmp_path)

    install(base, url)
    run(base, "-c", WITHOUT_TORCH, "emu", cwd=tmp_path)
    jobs = json.loads(run(base, "-m", "matloom", "doctor", "--json", cwd=tmp_path))["jobs"]
    assert jobs["run on emu or a board"]["ready"] and not jobs["export and verify"]["ready"]
