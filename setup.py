"""Build the native part, on Linux only: elsewhere the plugin installs and stays out of the way."""

import runpy
import sys
import sysconfig
from glob import glob

from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NATIVE = "pytest_jail/native"
RECIPES = "pytest_jail.recipes"


class BuildWithInit(build_ext):
    def build_extension(self, extension):
        self.mkpath(self.build_temp)
        runpy.run_path(f"{NATIVE}/build.py")["compile_init"](NATIVE, self.build_temp)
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
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit(
            "pytest-jail does not run on free-threaded Python: its extension needs the usual layout of "
            "objects. Fix: use the usual build of the same version."
        )
    setup(
        cffi_modules=[f"{NATIVE}/build.py:builder"],
        cmdclass={"build_ext": BuildWithInit, "build_py": BuildWithRecipes},
        options={"bdist_wheel": {"py_limited_api": "cp315"}},
    )
else:
    setup()
