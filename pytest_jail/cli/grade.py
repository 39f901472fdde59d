"""``pytest-jail grade``: score submissions against tests that they cannot see or forge."""

import argparse
import os
import sys

from pytest_jail import values
from pytest_jail.cli import complain
from pytest_jail.cli.arguments import Parser, add_settings, settings_from
from pytest_jail.errors import JailError, SettingError
from pytest_jail.grading.assignment import Assignment, read_provided, read_reference, read_tests, sources_of
from pytest_jail.grading.downloads import find_handins
from pytest_jail.grading.names import name_submissions
from pytest_jail.settings import DEFINITIONS, UNTRUSTED, parse_settings
from pytest_jail.text import printable

_DESCRIPTION = """\
Score each submission on the tests that the reference solution passes. The tests run outside and
the submission in a fresh jail for each test, so it can neither read them nor forge its score.
The exit status is 0 if every submission was graded, whatever the scores."""
#: These have no meaning for untrusted code, or would let a busy machine cost marks.
_INAPPLICABLE = ("publish", "pass_env", "on_throttle")


def add_assignment(parser: Parser, without: tuple[str, ...] = ()) -> None:
    """The arguments that ``read_assignment`` takes."""
    add = parser.add_argument
    add("tests", metavar="TESTS", help="a folder of pytest or unittest tests, or one file")
    add(
        "--reference", metavar="DIR", required=True, help="a correct solution, which fixes the modules' names"
    )
    add(
        "--provide",
        metavar="PATH",
        action="append",
        default=[],
        help="a module, data file or folder of yours to put beside each submission; repeatable",
    )
    add(
        "--leave-out",
        metavar="ID",
        action="append",
        default=[],
        help="a test, class or file not to grade, such as test_hw.py::test_speed; repeatable",
    )
    add(
        "--build",
        metavar="COMMAND",
        default="",
        help="a shell command, such as make, to run once in each submission's jail",
    )
    add("--total-time", metavar="TIME", default="5m", help="for all of one submission's tests (default: 5m)")
    add(
        "--same-process",
        action="store_true",
        help="run the tests in the jail too, so that they can patch anything; scores could then be forged",
    )
    add_settings(parser, UNTRUSTED, without=(*_INAPPLICABLE, *without))


def _parser() -> Parser:
    add_assignment(parser := Parser("grade", _DESCRIPTION))
    add = parser.add_argument
    add(
        "submissions",
        metavar="SUBMISSION",
        nargs="+",
        help="a folder, a file or an archive, or a whole class's download",
    )
    add("--out", metavar="DIR", required=True, help="where to write scores.csv, index.html and the feedback")
    add("-n", dest="workers", metavar="N", help="local workers (default: one a core, or none beside --tx)")
    add("--tx", metavar="SPEC", action="append", default=[], help="a remote xdist worker, such as ssh=HOST")
    add(
        "--resume",
        action="store_true",
        help="grade only what is unfinished or has changed since the last run",
    )
    add("--cgroup", metavar="PATH", help="a delegated cgroup to create jails under")
    return parser


def _existing(path: str, role: str) -> str:
    if not os.path.exists(path):
        raise SettingError(f"{role} {path} does not exist")
    # Its folder is resolved so that paths compare; its own name stays, as it names a submission.
    folder, leaf = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), leaf)


def _workers(arguments: argparse.Namespace, submissions: int) -> list[str]:
    if arguments.workers in (None, "auto", "logical"):
        count = 0 if arguments.tx and arguments.workers is None else len(os.sched_getaffinity(0))
    elif arguments.workers.isascii() and arguments.workers.isdigit():
        count = int(arguments.workers)
    else:
        raise SettingError(f"-n {arguments.workers}: expected a number of workers, or auto")
    return [*["popen"] * min(count, submissions), *arguments.tx] or ["popen"]


def read_assignment(arguments: argparse.Namespace, submissions: list[str], out: str) -> Assignment:
    settings_from(arguments)
    try:
        total_time = values.seconds(arguments.total_time, ".")
    except ValueError as error:
        raise SettingError(f"--total-time {arguments.total_time}: {error}") from None
    tests = os.path.realpath(_existing(arguments.tests, "TESTS"))
    reference = os.path.realpath(_existing(arguments.reference, "--reference"))
    for path in [tests, reference, *submissions]:
        if f"{path}/".startswith(f"{out}/"):
            raise SettingError(f"--out {arguments.out} holds {path}; give the results a folder of their own")
    for path in submissions:
        if f"{tests}/".startswith(f"{os.path.realpath(path)}/"):
            raise SettingError(
                f"the submission {path} holds the tests; name each submission, as in handins/*"
            )
    provided = read_provided(_existing(path, "--provide") for path in arguments.provide)
    solution, modules = read_reference(reference, [tests, out, *submissions], provided)
    folder, files, target = read_tests(tests, modules, sources_of(solution), [reference, out, *submissions])
    flags = {name: it for name, it in vars(arguments).items() if name in DEFINITIONS and it is not None}
    places = {
        os.path.dirname(path) if path.count("/") > 3 else path for path in map(os.path.realpath, submissions)
    }
    private = (os.getcwd(), tests if not target else os.path.dirname(tests), reference, out, *sorted(places))
    cgroup = os.path.abspath(arguments.cgroup) if getattr(arguments, "cgroup", None) else None
    rules = (flags, os.getcwd(), total_time, arguments.same_process, private, cgroup)
    left_out = tuple(it.removeprefix(f"{arguments.tests.rstrip('/')}/") for it in arguments.leave_out)
    return Assignment(
        folder, provided | files, target, solution, modules, provided, *rules, left_out, arguments.build
    )


def _relies_on_modes(assignment: Assignment) -> bool:
    from pytest_jail.sandbox import runtime
    from pytest_jail.sandbox.spec import Spec

    spec = Spec(parse_settings(assignment.flags, assignment.base), cgroup=assignment.cgroup)
    try:
        return os.geteuid() == 0 and runtime.describe_host(spec).isolation == "user"
    except JailError:  # the workers, which may be on other hosts, will say so
        return False
    finally:
        runtime.close_idle()


def _few(names: list[str]) -> str:
    return ", ".join(names[:10]) + ", ..." * (len(names) > 10)


def main(argv: list[str]) -> int:
    arguments = _parser().parse(argv)
    if sys.platform != "linux":
        raise JailError("grading needs Linux")
    out = os.path.realpath(arguments.out)
    paths = [_existing(path, "the submission") for path in arguments.submissions]
    assignment = read_assignment(arguments, paths, out)

    from tqdm import tqdm

    from pytest_jail.grading.batch import Batch
    from pytest_jail.grading.formats import audit
    from pytest_jail.grading.formats.store import Store
    from pytest_jail.grading.sheets import FORGEABLE

    store = Store(out)
    earlier_paths = {name: it.sheet.path for name, it in store.records.items()}
    handins = {it.path: it for it in find_handins(paths, out, {*map(os.path.basename, assignment.reference)})}
    labels = {path: it.label for path, it in handins.items() if it.label}
    stems = {*assignment.modules, *(os.path.splitext(it)[0].casefold() for it in assignment.reference)}
    names = name_submissions(handins, earlier_paths, stems, labels)
    submissions = {name: handins[path] for name, path in names.items()}
    batch = Batch(assignment, submissions, store)
    if arguments.resume:
        batch.resume()
    kept = len(batch.sheets)
    workers = _workers(arguments, len(submissions) - kept)
    # Where only modes keep the results from a jail, they must be closed to others from the start.
    os.makedirs(out, 0o770 if _relies_on_modes(assignment) else 0o777, exist_ok=True)
    with tqdm(total=len(submissions), initial=kept, unit=" submissions", leave=False, disable=None) as bar:
        batch.run(workers, bar.update)

    for remark in [*batch.remarks, *[FORGEABLE] * arguments.same_process]:
        complain(remark)
    if unusable := sorted(name for name, sheet in batch.sheets.items() if sheet.notes and not sheet.score):
        complain(f"{len(unusable)} scored 0 because they could not be read or imported: {_few(unusable)}")
        if len(submissions) == 1 and (os.path.isdir(paths[0]) or paths[0].lower().endswith(".zip")):
            complain(
                f"if that holds a whole class, unpack it and name each submission, as in {unusable[0]}/*"
            )
    troubles = {name: sheet.trouble for name, sheet in batch.sheets.items() if sheet.trouble}
    for name, trouble in troubles.items():
        stays = "" if batch.whole_class[name].trouble else "; its earlier score stays"
        complain(f"{name} was not graded: {trouble}{stays}")
    if stale := [name for name in batch.out_of_date() if name not in submissions]:
        complain(f"these keep results from other tests, settings or an earlier release: {_few(stale)}")
    if ruled := [name for name, sheet in batch.sheets.items() if audit.has_losses(sheet)]:
        complain(f"audit.txt lists marks that were lost to the jail's own rules: {_few(sorted(ruled))}")
    earlier = f" ({kept} unchanged since the last run)" if arguments.resume else ""
    others = len(batch.whole_class) - len(submissions)
    earlier += f", beside {others} from earlier runs" if others else ""
    print(f"graded {len(submissions) - len(troubles)} of {len(submissions)} submissions{earlier}")
    print(printable(f"see {os.path.join(arguments.out, 'index.html')} and scores.csv beside it"))
    return 1 if troubles else 0
