"""A third-party plugin, executed from CNI_PATH."""

import json
import os
import sys

from cni import result, text
from cni.config import Field
from cni.errors import CniError, Code
from cni.request import Owner, Request
from cni.result import Result


class ExternalPlugin:
    """A plugin that is another program, found on CNI_PATH and run once for each call."""

    def __init__(self, plugin_type: Field) -> None:
        self._name = plugin_type.required().text()
        if any(character in self._name for character in "/\\:\0"):
            raise plugin_type.error(f"{self._name!r} must be a file's name, without a directory")

    def add(self, request: Request) -> Result:
        output = self._execute(request, "ADD")
        try:
            return result.parse(Field(text.parse_json(output, "its output")))
        except CniError as error:
            message = f"plugin {self._name} gave a bad result: {error}"
            raise CniError(Code.DECODING_FAILURE, message) from error

    def delete(self, request: Request) -> None:
        self._execute(request, "DEL")

    def check(self, request: Request) -> None:
        self._execute(request, "CHECK")

    def gc(self, request: Request, keep: set[Owner]) -> None:
        self._execute(request, "GC")

    def status(self, request: Request) -> None:
        self._execute(request, "STATUS")

    def find(self, request: Request) -> str | None:
        names = [f"{self._name}.exe", self._name] if sys.platform == "win32" else [self._name]
        directories = filter(None, request.env.get("CNI_PATH", "").split(os.pathsep))
        paths = (os.path.join(directory, name) for directory in directories for name in names)
        return next(filter(os.path.isfile, paths), None)

    def _execute(self, request: Request, command: str) -> bytes:
        import subprocess  # Slow to import, and the usual configs need no other program.

        if request.caller:  # The server declines such calls; this one has changed under it.
            raise CniError(Code.TRY_AGAIN_LATER, f"the server does not execute {self._name}")
        path = self.find(request)
        if path is None:
            searched = request.env.get("CNI_PATH", "")
            message = f"there is no plugin {self._name!r} in CNI_PATH {searched!r}"
            raise CniError(Code.INVALID_ENVIRONMENT, message)
        done = subprocess.run(
            [path],
            input=json.dumps(request.config.value).encode(),
            env={**request.env, "CNI_COMMAND": command},
            capture_output=True,
        )
        request.log.extend(done.stderr.decode(errors="replace").splitlines())
        if done.returncode:
            raise self._failure(done.returncode, done.stdout or done.stderr)
        return done.stdout

    def _failure(self, exit_code: int, output: bytes) -> CniError:
        try:
            error = Field(text.parse_json(output, "its output"))
            code = error["code"].required().number(1, 2**32)
            return CniError(code, f"{self._name}: {error['msg'].text()}", error["details"].text())
        except CniError:
            message = f"plugin {self._name} exited with status {exit_code}"
            return CniError(Code.INTERNAL, message, output[:1000].decode(errors="replace"))
