"""Build the native part, on Linux only: elsewhere the plugin installs and stays out of the way."""

import os
import shlex
import sys
import sysconfig
from glob import glob

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NATIVE = "pytest_jail/native"
RECIPES = "pytest_jail.recipes"
FREESTANDING = "-O2 -s -static -nostdlib -ffreestanding -fno-stack-protector -fno-pie -no-pie -Wall"


class BuildWithInit(build_ext):
    """Compile the init program first, because the extension carries it as bytes."""

    def build_extension(self, extension):
        init = os.path.abspath(os.path.join(self.build_temp, "jail-init"))
        compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
        self.mkpath(self.build_temp)
        self.spawn([*compiler, *FREESTANDING.split(), "-o", init, f"{NATIVE}/init.c"])
        with open(init, "rb") as program, open(f"{init}.inc", "w") as listing:
            listing.write(",".join(map(str, program.read())))
        extension.include_dirs += [self.build_temp, NATIVE]
        extension.depends += glob(f"{NATIVE}/*.[ch]")
        super().build_extension(extension)


class BuildWithRecipes(build_py):
    """The package is a symlink to rootfs/, which pip turns into a plain file when it unpacks a zip."""

    def finalize_options(self):
        super().finalize_options()
        if RECIPES not in self.packages:
            self.packages.append(RECIPES)
            self.package_dir[RECIPES] = "rootfs"


if sys.platform == "linux":
    setup(
        cffi_modules=[f"{NATIVE}/build.py:builder"],
        cmdclass={"build_ext": BuildWithInit, "build_py": BuildWithRecipes},
        options={"bdist_wheel": {"py_limited_api": "cp315"}},
    )
else:
    setup()
