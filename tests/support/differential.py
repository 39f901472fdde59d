"""Run a suite plain and jailed, and compare reports, warnings, output, JUnit XML and exit code.

This module is also the plugin that records those runs.
"""

import difflib
import itertools
import json
import os
import pprint
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

_VARYING = [
    (r"0x[0-9a-f]{6,}", "0xADDRESS"),
    (r" in \d+\.\d+s( \(\S+\))?", " in TIME"),
    (r"\[gw\d+\] linux.*\n?", ""),
    (r"popen-gw\d+/", ""),
    (r"(?m)^(=|-|_|!){3,} (.*) \1{3,}$", r"\1\1\1 \2"),
    (r"(?m)^-{1,2} (generated xml file: .*) -{1,3}$", r"--- \1"),  # a long path leaves fewer dashes
    (r"(?m)^jail: .*\n", ""),
    (r"(?ms)^=== jail.*?(?=^=== |^--- |^!!! |^\d+ (passed|failed))", ""),
    (r"(?ms)^\S*= jail summary.*?^verdicts: [^\n]*\n", ""),
]


#: Each way in which a test can come to run in a jail: its options, and what its report then says.
PATHS = {
    "direct": ("--jail --path=direct", "forked directly"),
    "ahead": ("--jail --path=ahead", "forked ahead"),
    "in-call": ("--jail --path=in-call", "forked in the call hook"),
    "module": ("--jail-scope=module", "in its module's jail"),
    "worker": ("--jail-scope=worker", "in its worker's jail"),
}


class Run(NamedTuple):
    exit_code: int
    output: str
    reports: list
    warnings: list
    junit: list
    #: For each test that was jailed, what its last attempt left on its report.
    jails: dict
    #: With the header and the summary of the jails, and all that varies.
    whole_output: str

    def report(self, name, when="call"):
        [found] = [it for it in self.reports if it["nodeid"].endswith(f"::{name}") and it["when"] == when]
        return found

    def outcomes(self):
        """For each test, the word of its first report that did not pass."""
        words = {}
        for report in self.reports:
            name = report["nodeid"].split("::", 1)[-1]
            if words.get(name, "passed") == "passed":
                failed_outside_call = report["outcome"] == "failed" and report["when"] != "call"
                xfailed = report["outcome"] == "skipped" and report["wasxfail"] is not None
                words[name] = "error" if failed_outside_call else "xfailed" if xfailed else report["outcome"]
        return words

    def verdicts(self):
        return {nodeid.split("::", 1)[-1]: jail["verdict"] for nodeid, jail in self.jails.items()}


def write(folder, **files):
    """Write Python files, named without their suffix."""
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return folder


def command(*arguments, plugins=()):
    named = [word for plugin in ("jail", *plugins) for word in ("-p", plugin)]
    return [sys.executable, "-m", "pytest", *named, *map(str, arguments)]


def environment(**more):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "COV"))}
    inherited = [more.pop("PYTHONPATH", None), os.environ.get("PYTHONPATH")]
    path = [*filter(None, inherited), str(Path(__file__).parents[1])]
    fixed = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(path), "COLUMNS": "120"}
    kept.pop("PYTHONUNBUFFERED", None)
    return {**kept, **fixed, "PYTHONHASHSEED": "0", **more}


def run(
    folder,
    *arguments,
    plugins=(),
    env=(),
    stdin=b"",
    python=(sys.executable,),
    has_plugin=True,
    caller=subprocess,
):
    """Run pytest in ``folder`` with only the named plugins."""
    record, junit = folder.parent / f"{folder.name}.json", folder.parent / f"{folder.name}.xml"
    record.unlink(missing_ok=True)
    own = [f"--record={record}", f"--junit-xml={junit}", f"--basetemp={folder}.tmp", f"--rootdir={folder}"]
    argv = command(*own, *arguments, plugins=[__name__, *plugins])
    if not has_plugin:
        del argv[3:5]
    argv[:1] = python
    done = caller.run(
        argv,
        text=False,
        cwd=folder,
        env=environment(**dict(env)),
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=900,
    )
    output = steady(whole := done.stdout.decode(errors="backslashreplace"))
    if not record.exists() or "INTERNALERROR" in output:
        pytest.fail(output[-1500:], pytrace=False)
    recorded = json.loads(record.read_text())
    return Run(
        done.returncode,
        output,
        recorded["reports"],
        recorded["warnings"],
        _junit(junit),
        recorded["jails"],
        whole,
    )


def compare(
    folder, *arguments, modes=("--jail", "--mark-alternate"), output=True, jailed_runs=None, **options
):
    """Assert that each mode gives plain pytest's results, and return the plain run."""
    plain = run(folder, *arguments, **options)
    assert plain.reports, plain.output
    assert not plain.jails
    in_order = sorted if "-n" in arguments else lambda items, key: items
    for mode in modes:
        jailed = run(folder, *arguments, *mode.split(), **options)
        assert jailed.jails, jailed.output
        if jailed_runs is not None:
            jailed_runs.append(jailed)
        for part, key in (("reports", lambda it: it["nodeid"]), ("warnings", str), ("junit", str)):
            expected, found = (in_order(getattr(it, part), key=key) for it in (plain, jailed))
            assert_same(*(pprint.pformat(it, width=150) for it in (expected, found)), f"{mode}: {part}")
        assert jailed.exit_code == plain.exit_code, mode
        if output and "-n" not in arguments:
            assert_same(plain.output, jailed.output, f"{mode}: output")
    return plain


def assert_same(plain, jailed, what):
    lines = difflib.unified_diff(plain.splitlines(), jailed.splitlines(), "plain", what, n=2, lineterm="")
    if plain != jailed:
        pytest.fail("\n".join(itertools.islice(lines, 30)), pytrace=False)


def steady(text):
    for pattern, replacement in _VARYING:
        text = re.sub(pattern, replacement, text)
    return text


def _junit(path):
    suite = ElementTree.parse(path).find("testsuite")
    counts = [suite.get(name) for name in ("tests", "errors", "failures", "skipped")]
    return [counts, *filter(None, map(_element, suite))]


def _element(element):
    if element.get("name", "").startswith(("jail.", "hypothesis-statistics")):
        return None
    children = list(filter(None, map(_element, element)))
    attributes = {name: steady(value) for name, value in sorted(element.items()) if name != "time"}
    is_empty = element.tag == "properties" and not children
    return None if is_empty else [element.tag, attributes, steady(element.text or ""), children]


# The plugin


def pytest_addoption(parser):
    parser.addoption("--record")
    parser.addoption("--mark-alternate", action="store_true", help="mark every other test")
    parser.addoption(
        "--path", choices=PATHS, help="jail every test, and let none take a faster way than this"
    )


class Direct:
    def pytest_runtest_setup(self):
        pass


class Ahead:
    def pytest_fixture_setup(self):
        pass


def pytest_configure(config):
    if config.option.path:
        from pytest_jail.plugin.fast import forking_ahead

        # In a short suite, forking ahead would not pay.
        forking_ahead._SHORTEST_STRETCH = forking_ahead._SHORTEST_BARE_STRETCH = 1
        if plugin := {"direct": Direct, "ahead": Ahead}.get(config.option.path):
            config.pluginmanager.register(plugin())
    if config.option.record and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(Path(config.option.record)))


def pytest_collection_modifyitems(config, items):
    if config.option.mark_alternate:
        for item in items[::2]:
            item.add_marker(pytest.mark.jail)


class Recorder:
    pytest_jail_stateless = True

    def __init__(self, path):
        self.path = path
        self.data = {"reports": [], "warnings": [], "jails": {}}

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if hasattr(report, "jail"):
            self.data["jails"][report.nodeid] = report.jail | {"when": report.when}
        self.data["reports"].append(
            {
                "nodeid": report.nodeid,
                "head": report.head_line,
                "location": report.location,
                "when": report.when,
                "outcome": report.outcome,
                "wasxfail": getattr(report, "wasxfail", None),
                "longrepr": steady(report.longreprtext),
                "sections": [[title, steady(text)] for title, text in report.sections],
                "keywords": sorted(set(report.keywords) - {"jail"}),
                "properties": [
                    [name, steady(str(it))] for name, it in report.user_properties if name[:5] != "jail."
                ],
                "custom": getattr(report, "custom", None),
            }
        )

    def pytest_warning_recorded(self, warning_message, nodeid):
        it = warning_message
        self.data["warnings"].append(
            [nodeid, it.category.__name__, steady(str(it.message)), it.filename, it.lineno]
        )

    def pytest_unconfigure(self):
        self.path.write_text(json.dumps(self.data))
