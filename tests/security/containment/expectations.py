"""What each isolation without namespaces cannot stop, and the cases that mean nothing there.

The threat model names all of the first kind. Their tests assert that the act works, so that it stays true.
"""

from canaries import ISOLATION

from pytest_jail.plugin.losses.withheld import Withheld
from pytest_jail.sandbox import isolation

__all__ = ["pytest_collection_modifyitems"]

_SEEN = "list_processes find_kernel_secrets_unmasked"
_THROUGH = {
    "namespaces": "",
    "landlock": f"{_SEEN} open_a_device_in_a_mount",
    "user": f"""{_SEEN} read_beside_the_project read_through_a_symlink read_above_the_root read_shared_memory
        read_a_checkouts_credentials read_credentials_in_a_mount read_credentials_in_a_writable_mount
        open_a_device_in_a_mount write_to_a_fifo_in_the_project write_to_a_fifo_in_a_mount
        find_other_devices find_firmware_tables""",
}
GETS_THROUGH = {f"test_{it}" for it in _THROUGH[ISOLATION].split()}
#: They ask for a setting that needs namespaces, or look at the flags of mounts.
_MEANINGLESS = """make_a_file_setuid_with_no_filter set_the_inits_limits_with_no_filter
    find_the_hosts_device_nodes_writable find_kernel_settings_writable find_sysfs_writable
    find_cgroup_files_writable find_kernel_files_that_root_could_chmod memory_flood_in_socket_buffers"""
#: A spare uid cannot write to a mount of root's, so these have no control.
_NEED_A_MOUNT = "write_to_a_mount create_a_setuid_file make_a_setuid_node make_a_file_setgid"
_LEFT_OUT = {"namespaces": "", "landlock": _MEANINGLESS, "user": f"{_MEANINGLESS} {_NEED_A_MOUNT}"}

# A spare uid is refused for tests, since it hides too little. Here it is to show how much.
isolation._user_obstacle = lambda spec: None
# Each case is meant to be refused. Naming its target in `withhold` would hide it, and so test another guard.
Withheld._is_refused = lambda self, path: False


def pytest_collection_modifyitems(items):
    left_out = {f"test_{it}" for it in _LEFT_OUT[ISOLATION].split()}
    items[:] = [it for it in items if it.originalname not in left_out]
