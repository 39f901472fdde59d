"""A script that describes its interpreter in JSON."""

import json
import os
import sys


def c_library() -> str:
    try:
        return str(os.confstr("CS_GNU_LIBC_VERSION"))
    except (ValueError, OSError):
        with open("/proc/self/maps", "rb") as regions:
            is_musl = b"/ld-musl-" in (mapped := regions.read()) or b"musl/libc.so" in mapped
        return "musl" if is_musl else "an unknown C library"


def installed() -> list[list[str]]:
    """The name and version of each distribution. importlib.metadata would take longer than all the rest."""
    found = []
    for folder in filter(os.path.isdir, sys.path):
        for name in os.listdir(folder):
            stem, kind = os.path.splitext(name)
            if kind in (".dist-info", ".egg-info"):
                found.append([*stem.split("-"), "0"][:2])
    return found


def describe() -> dict[str, object]:
    programs = ("/usr/bin/apt-get", "/sbin/apk", "/usr/bin/dnf")
    return {
        "executable": sys.executable,
        "implementation": sys.implementation.name,
        "libc": c_library(),
        "installed": installed(),
        "is_managed": sys.prefix == sys.base_prefix
        and os.path.exists(os.path.join(os.path.dirname(os.__file__), "EXTERNALLY-MANAGED")),
        "package_manager": next((os.path.basename(it) for it in programs if os.path.exists(it)), ""),
    }


json.dump(describe(), sys.stdout)
