"""``pytest-jail gradescope``: write an autograder archive, to Gradescope's specification."""

import base64
import hashlib
import io
import json
import os
import shlex
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from pytest_jail.atomic import replacing
from pytest_jail.cli import USAGE_ERROR, complain, grade
from pytest_jail.cli.arguments import Parser
from pytest_jail.errors import SettingError
from pytest_jail.grading.assignment import Assignment
from pytest_jail.grading.formats.tables import NOT_GRADED
from pytest_jail.remote.submission_files import Files
from pytest_jail.text import printable

_DESCRIPTION = """\
Write an archive to upload as a Gradescope autograder. It holds the tests, the reference solution
and this version of pytest-jail, and grades each submission as `pytest-jail grade` does."""
#: These name the host's own files or services, which Gradescope's container lacks.
_INAPPLICABLE = ("rootfs", "mounts", "connect", "cpus", "io")
_PACKAGE = Path(__file__).parent.parent

_SETUP = """\
#!/bin/bash
# Gradescope runs this once, as root, to build the autograder's image.
set -euo pipefail
cd "$(dirname "$0")"
umask 022
export DEBIAN_FRONTEND=noninteractive

if ! command -v gcc >/dev/null || [[ $(/sbin/ldconfig -p) != *libseccomp.so.2* ]]; then
    apt-get update
    apt-get install -y --no-install-recommends gcc libc6-dev libseccomp2
fi
if ! python=$(command -v python{version}); then
    apt-get update
    apt-get install -y --no-install-recommends ca-certificates python3-venv
    python3 -m venv /opt/uv
    /opt/uv/bin/pip install uv
    export UV_PYTHON_INSTALL_DIR=/opt/pytest-jail-python
    /opt/uv/bin/uv python install {version}
    python=$(/opt/uv/bin/uv python find {version})
fi
"$(realpath "$python")" -m venv /opt/pytest-jail
/opt/pytest-jail/bin/pip install ./pytest_jail-*.whl -r requirements.txt
/opt/pytest-jail/bin/python -m pytest_jail.native.build
"""
_RUN = """\
#!/bin/bash
# Gradescope runs this for each submission. What it prints is for the instructor alone.
set -euo pipefail
cd /autograder
chmod o-rwx .  # all that hides the tests if the host has neither namespaces nor Landlock
mkdir -p results
cp source/not-graded.json results/results.json
rm -rf graded
cd source
if /opt/pytest-jail/bin/pytest-jail grade {arguments} ../submission --out=../graded -n1; then
    cp ../graded/*/results.json ../results/results.json
    cat ../graded/audit.txt
fi
"""


def _parser() -> Parser:
    parser = Parser("gradescope", _DESCRIPTION)
    grade.add_assignment(parser, without=_INAPPLICABLE)
    parser.add_argument("--out", metavar="FILE", required=True, help="the archive, such as autograder.zip")
    parser.add_argument("--requirements", metavar="FILE", help="what else the tests need, in pip's format")
    return parser


def _zip(files: Files, programs: tuple[str, ...] = ()) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name in programs else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def _wheel() -> tuple[str, bytes]:
    """This installation without its compiled part, which setup.sh builds for Gradescope's own C library."""
    ours = metadata.distribution("pytest-jail")
    stem = f"pytest_jail-{ours.version}"
    files = {
        f"pytest_jail/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes()
        for folder, _, names in _PACKAGE.walk(follow_symlinks=True)
        for path in (folder / it for it in sorted(names))
        if path.suffix not in (".so", ".pyc")
    }
    texts = {
        "METADATA": ours.read_text("METADATA") or ours.read_text("PKG-INFO"),
        "entry_points.txt": ours.read_text("entry_points.txt"),
        "WHEEL": "Wheel-Version: 1.0\nGenerator: pytest-jail\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files |= {f"{stem}.dist-info/{name}": str(text).encode() for name, text in texts.items()}
    digests = {name: base64.urlsafe_b64encode(hashlib.sha256(it).digest()) for name, it in files.items()}
    rows = [f"{name},sha256={digests[name].decode().rstrip('=')},{len(it)}\n" for name, it in files.items()]
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    return f"{stem}-py3-none-any.whl", _zip(files)


def _arguments(assignment: Assignment) -> list[str]:
    """For ``grade``, in the archive's folder."""
    words = [os.path.join("tests", assignment.folder, assignment.target).rstrip("/")]
    flags: list[tuple[str, object]] = [("reference", "reference"), ("total_time", assignment.total_time)]
    flags += [
        ("provide", f"provided/{it}") for it in sorted({it.split("/")[0] for it in assignment.provided})
    ]
    flags += [("leave_out", it) for it in assignment.left_out]
    flags += [("build", assignment.build)] * bool(assignment.build)
    for name, value in assignment.flags.items():
        if name == "seccomp" and value not in ("default", "none"):
            raise SettingError("--seccomp names a file, which the archive would lack")
        flags += [(name, it) for it in (value if isinstance(value, list) else [value])]
    switches = ["--same-process"] * assignment.same_process
    return [*(f"--{name.replace('_', '-')}={it}" for name, it in flags), *switches, *words]


def _try_reference(files: Files, arguments: list[str]) -> None:
    """A test that cannot be used must show now, and not as each student's result."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        command = [sys.executable, "-m", "pytest_jail", "grade", *arguments, "reference", "--out=out", "-n1"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    said = done.stderr.strip().removeprefix("pytest-jail: ")
    if done.returncode == USAGE_ERROR:
        raise SettingError(said)
    if said:
        complain(f"the tests could not be tried here: {said}" if done.returncode else said)


def main(argv: list[str]) -> int:
    given = _parser().parse(argv)
    if os.path.isdir(out := os.path.realpath(given.out)):
        raise SettingError(f"--out {given.out} is a folder; give a file's name, such as autograder.zip")
    assignment = grade.read_assignment(given, [], out)
    parts = {
        f"tests/{assignment.folder}": assignment.tests,
        "reference": assignment.reference,
        "provided": assignment.provided,
    }
    files = {f"{top}/{name}": content for top, part in parts.items() for name, content in part.items()}
    _try_reference(files, arguments := _arguments(assignment))
    requirements = Path(given.requirements).read_text("utf-8-sig") + "\n" if given.requirements else ""
    if any(b"gradescope_utils" in it for it in assignment.tests.values()):
        requirements += "gradescope-utils\n"
    texts = {
        "setup.sh": _SETUP.format(version="{}.{}".format(*sys.version_info)),
        "run_autograder": _RUN.format(arguments=shlex.join(arguments)),
        "requirements.txt": requirements,
        # The specification demands a score.
        "not-graded.json": json.dumps({"score": 0, "output": f"{NOT_GRADED} Tell your instructor."}),
    }
    files |= {name: os.fsencode(text) for name, text in texts.items()} | dict([_wheel()])
    with replacing(out) as partial:
        Path(partial).write_bytes(_zip(files, ("setup.sh", "run_autograder")))
    print(printable(f"wrote {given.out}; upload it under Configure Autograder"))
    return 0
