import json
import os
import sys

from support.host import require

#: The kernel can only make a read slower, so a busy machine cannot fail this.
SCRIPT = """
import json, sys
from pytest_jail import Jail

with Jail(io="1m", mounts=[f"{sys.argv[1]}:/data"]) as jail:
    done = jail.run(["dd", "if=/data/file", "of=/dev/null", "bs=64k", "iflag=direct"], check=True)
print(json.dumps([done.usage.wall_seconds, done.stderr.decode()]))
"""


def test_reading_a_disk_is_held_to_the_rate(caller, tmp_path):
    require(os.major(tmp_path.stat().st_dev), "temporary files are not on a disk")
    with open(tmp_path / "file", "wb", buffering=0) as file:
        file.write(os.urandom(1 << 20))
        os.fsync(file.fileno())
    done = caller.run([sys.executable, "-c", SCRIPT, caller.own(tmp_path)], check=True)
    seconds, report = json.loads(done.stdout)
    assert "1048576 bytes" in report
    assert seconds > 0.7
