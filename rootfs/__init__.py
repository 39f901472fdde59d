"""Recipes for ``pytest-jail rootfs``. The package ships them as ``pytest_jail.recipes``.

A recipe is a module with ``build(work, **options) -> str``, which makes a root filesystem somewhere below the
private directory ``work`` and returns its path.
"""

#: Each recipe's name, what it makes, and the options that it takes.
RECIPES: dict[str, tuple[str, tuple[str, ...]]] = {
    "alpine": ("Alpine's minirootfs, downloaded and checked against its checksum", ("release", "mirror")),
    "busybox": ("this machine's busybox and nothing else; needs no network", ()),
    "debian": ("a minimal Debian, built by mmdebstrap", ("release", "mirror")),
}
