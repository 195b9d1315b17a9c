"""macOS, as macft's modules see it. The libraries are not told, since they must load their Linux code."""

import builtins
import fcntl
import os
import platform
import resource
import sys
from types import ModuleType

OPEN_FILES = 256
F_NOCACHE, F_FULLFSYNC = 48, 51
fcntl_calls = []
"""The command of each call that only macOS has, with the path of its file."""


class _OnMac(ModuleType):
    def __init__(self, module, lacks=(), **attributes):
        super().__init__(module.__name__)
        vars(self).update(attributes, _module=module, _lacks=lacks)

    def __getattr__(self, name):
        if name in self._lacks:
            raise AttributeError(f"On macOS, {self.__name__} has no {name}.")
        return getattr(self._module, name)


def _fcntl(descriptor, command, *argument):
    if command not in (F_NOCACHE, F_FULLFSYNC):
        return fcntl.fcntl(descriptor, command, *argument)
    fcntl_calls.append((command, os.readlink(f"/proc/self/fd/{descriptor}")))  # noqa: PTH115
    return 0


MODULES = {
    "sys": _OnMac(sys, platform="darwin"),
    "os": _OnMac(os, lacks=("sched_getaffinity", "posix_fadvise")),
    "fcntl": _OnMac(fcntl, F_NOCACHE=F_NOCACHE, F_FULLFSYNC=F_FULLFSYNC, fcntl=_fcntl),
    "platform": _OnMac(
        platform, machine=lambda: "arm64", mac_ver=lambda: ("15.5", ("", "", ""), "arm64"), libc_ver=lambda: ("", "")
    ),
}


def install(folder, *, has_compiler):
    """For the rest of the process, before macft is imported. `folder` is for the stand-ins of macOS's programs."""
    real_import = builtins.__import__

    def import_on_mac(name, globals=None, *args, **kwargs):
        is_from_macft = (globals or {}).get("__name__", "").partition(".")[0] == "macft"
        return MODULES[name] if is_from_macft and name in MODULES else real_import(name, globals, *args, **kwargs)

    builtins.__import__ = import_on_mac
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    programs = {"caffeinate": 'exec tail --pid="$3" -f /dev/null'}
    if not has_compiler:  # Stale Command Line Tools: the compiler is there, and cannot find its headers.
        programs["g++"] = """[ "$1" = --version ] || { echo "fatal error: 'cmath' file not found"; exit 1; }"""
        os.environ["TMPDIR"] = str(folder)  # MLX keeps the kernels that it has compiled there.
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def install_in_loaded_modules(patch):
    """For one test, in a process that has imported macft already."""
    for name, module in list(sys.modules.items()):
        for library, on_mac in MODULES.items() if name.partition(".")[0] == "macft" else ():
            if vars(module).get(library) is on_mac._module:
                patch(module, library, on_mac)
