"""Shell scripts in a bare jail, for tests of the files that they leave."""

import os

from pytest_jail.sandbox.watch import Watch

#: Prints every path, mode, link target and checksum below the given directories, as the jail sees them.
LISTING = """
find {0} -xdev | sort | while read -r path; do
    stat -c '%A %N' "$path"
    if [ -f "$path" ] && [ ! -L "$path" ]; then stat -c '%s %Y' "$path"; md5sum <"$path"; fi
done
"""


def run(jail, *argv):
    """Run a command that must succeed, and return its output."""
    reader, writer = os.pipe()
    output = bytearray()
    try:
        with open(writer, "wb"):
            environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
            process = jail.spawn(list(argv), env=environment, cwd="/", fds={1: writer, 2: writer})
        watch = Watch(jail)
        watch.capture(reader, output.extend)
        watch.wait(process)
        watch.drain()
        watch.finish(process, completed=True, last=False)
    finally:
        os.close(reader)
    text = output.decode(errors="surrogateescape")
    assert process.returncode == 0, text
    return text


def sh(jail, script):
    return run(jail, "/bin/sh", "-ec", script)


def listing(jail, *directories):
    return sh(jail, LISTING.format(" ".join(map(str, directories))))
