"""Running macft in a process of its own, as one of the installs in `tests/installs`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.runs import Outcome

TESTS = Path(__file__).parent.parent


class Install:
    """Call it with a command's words. One worker process runs all such commands, to save start-up time."""

    def __init__(self, kind, python=None, **variables):
        """`python` is that of an environment with only the built wheel. Without one, this checkout serves."""
        self.kind = kind
        self._command = [python or sys.executable, "-m", "installs", kind]
        paths = [TESTS] if python else [TESTS, TESTS.parent]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | variables
        self._worker = None

    def start(self, *words, **streams):
        return subprocess.Popen([*self._command, *map(str, words)], env=self.environment, text=True, **streams)

    def __call__(self, *words):
        if self._worker is None:
            self._worker = self.start(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        request = {"folder": str(Path.cwd()), "words": list(map(str, words))}
        print(json.dumps(request), file=self._worker.stdin, flush=True)
        return Outcome(*json.loads(self._worker.stdout.readline()))

    def close(self):
        if self._worker:
            self._worker.communicate()
