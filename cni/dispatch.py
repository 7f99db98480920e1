"""Bytes in, bytes out: the one path for executables, the server and library callers."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from cni import call_counts, plugins, request, subnet_env
from cni.config import Field
from cni.errors import CniError, Code
from cni.plugin_types import WINDOWS_TYPES
from cni.plugins import keys
from cni.request import Caller, Plugin, Request
from cni.result import VERSIONS

if TYPE_CHECKING:
    import hns


class Reply(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes


def run(
    plugin: str, env: Mapping[str, str], stdin: bytes, *, hns_client: "hns.Client | None" = None
) -> Reply:
    """Answer one CNI call as the executable named `plugin` would. Failures are replies too.

    With `hns_client`, pods attach through that client on any system.
    """
    return answer(plugin, env, stdin, hns_client)


def answer(
    plugin: str,
    env: Mapping[str, str],
    stdin: bytes,
    hns_client: "hns.Client | None" = None,
    caller: Caller | None = None,
) -> Reply:
    handler = plugins.built_in(plugin)
    if handler is None:
        raise ValueError(f"there is no built-in plugin named {plugin!r}")
    command, version = env.get("CNI_COMMAND"), VERSIONS[-1]
    if not command:
        banner = f"CNI {plugin} plugin (pyflannel)\nCNI versions: {', '.join(VERSIONS)}"
        return _reply(0, None, [banner])
    if command == "VERSION":
        return _reply(0, {"cniVersion": version, "supportedVersions": VERSIONS}, [])
    log: list[str] = []
    began, config, code = time.monotonic(), Field({}), None
    try:
        request.check_environment(env)
        config = request.read_config(command, stdin)
        version = request.version_of(config)
        call = request.parse(env, config, log, hns_client)._replace(caller=caller)
        if command == "ADD":
            log += [f"warning: {each}" for each in keys.unread(plugin, config, call.on_windows)]
        return _reply(0, _perform(handler, call, chained=plugin != "host-local"), log)
    except Exception as error:
        if caller:
            caller.on_failure(error)
        failure = _describe(error, command, log)
        code = failure["code"]
        return _reply(1, {"cniVersion": version, **failure}, log)
    finally:
        if plugin in ("flannel", *WINDOWS_TYPES):  # Not those that they call.
            _count(config, command, code, time.monotonic() - began, is_on_node=not hns_client)


def lost(stdin: bytes, error: OSError) -> Reply:
    """The reply for a call that the server took and did not answer.

    The server may have carried the call out, so the launcher does not repeat it.
    """
    version = VERSIONS[-1]
    with suppress(CniError):
        version = request.version_of(request.read_config("", stdin))
    message = f"pyflannel's server took the call and gave no reply: {error}"
    return _reply(1, {"cniVersion": version, "code": Code.TRY_AGAIN_LATER, "msg": message}, [])


def _count(
    config: Field, command: str, code: int | None, seconds: float, *, is_on_node: bool
) -> None:
    with suppress(CniError):
        if subnet_file := config["subnetFile"].text(subnet_env.DEFAULT_PATH if is_on_node else ""):
            call_counts.add(call_counts.path_beside(subnet_file), command, code, seconds)


def _perform(plugin: Plugin, call: Request, *, chained: bool) -> dict[str, Any] | None:
    if call.command == "ADD":
        # An IPAM plugin sees its caller's prevResult, and must not answer with it.
        previous = call.previous_result() if chained else None
        result = plugin.add(call)
        return (result if previous is None else result.after(previous)).to_json(call.version)
    if call.command == "DEL":
        plugin.delete(call)
    elif call.command == "CHECK":
        plugin.check(call)
    elif call.command == "STATUS":
        plugin.status(call)
    elif (keep := call.valid_attachments()) is None:
        call.warn("GC came without cni.dev/valid-attachments, so nothing was collected")
    else:
        plugin.gc(call, keep)
    return None


def _describe(error: Exception, command: str, log: list[str]) -> dict[str, Any]:
    code: int
    if isinstance(error, CniError):
        code, message, details = error.code, str(error), error.details
    elif isinstance(error, OSError):
        code, message, details = Code.IO_FAILURE, str(error), ""
    else:
        import traceback

        log.append("".join(traceback.format_exception(error)))
        code, message, details = Code.INTERNAL, f"internal error: {error!r}", ""
    if command == "STATUS" and code in (Code.TRY_AGAIN_LATER, Code.IO_FAILURE):
        code = Code.NOT_AVAILABLE
    if command == "DEL":
        # containerd takes a DEL error that says "not found" for success, and would not retry.
        message, details = (re.sub("(?i)not found", "missing", s) for s in (message, details))
    return {"code": code, "msg": message} | ({"details": details} if details else {})


def _reply(exit_code: int, document: dict[str, Any] | None, log: list[str]) -> Reply:
    stdout = b"" if document is None else json.dumps(document).encode() + b"\n"
    stderr = "".join(f"{line}\n" for line in log).encode(errors="backslashreplace")
    return Reply(exit_code, stdout, stderr)
