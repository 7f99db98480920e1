"""One call from a runtime, checked against the protocol before any plugin sees it."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cni import limits, result, text
from cni.config import Field, Prefix
from cni.errors import CniError, Code
from cni.result import VERSIONS, Result, at_least

if TYPE_CHECKING:
    from hns import Client as HnsClient
else:
    HnsClient = object  # Its name in quotes would make NamedTuple start Python's compiler.

# For each command: the version that brought it, and the variables that it needs.
_COMMANDS = {
    "ADD": ("0.1.0", ("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME")),
    "DEL": ("0.1.0", ("CNI_CONTAINERID", "CNI_IFNAME")),
    "CHECK": ("0.4.0", ("CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME")),
    "GC": ("1.1.0", ()),
    "STATUS": ("1.1.0", ()),
}
_NAME = rf"[a-zA-Z0-9][a-zA-Z0-9_.-]{{0,{limits.LONGEST_NAME - 1}}}"
_NAME_RULE = (
    "must start with a letter or digit, hold only those and _ . -, "
    f"and have at most {limits.LONGEST_NAME} characters"
)
# Windows opens these as devices, in whatever directory and with whatever extension.
_DEVICE = r"(?i)(CON|PRN|AUX|NUL|COM\d|LPT\d)(\..*)?"
_DEVICE_RULE = "is a device's name on Windows, and so cannot be a file's"
_IFNAME_RULE = "must be 1 to 15 bytes, not . or .., without / : % or white space"


class Owner(NamedTuple):
    """An attachment's key within its network."""

    container_id: str
    ifname: str


class Caller(NamedTuple):
    """The launcher for which the resident server acts."""

    netns: int | None  # CNI_NETNS as it opened it; the path may mean nothing here.
    is_waiting: Callable[[], bool]
    on_failure: Callable[[Exception], None]  # It raises, to give the call back to the launcher.


class Request(NamedTuple):
    """One CNI call: its command, environment and config, and the log for its warnings."""

    command: str
    version: str
    network: str
    owner: Owner
    netns: str
    config: Field
    env: Mapping[str, str]
    log: list[str]  # Lines for standard error.
    hns_client: HnsClient | None
    leased_subnet: Prefix | None = None  # From subnet.env, when the flannel plugin delegates.
    caller: Caller | None = None
    # The flannel plugin's paths, when it delegates.
    subnet_file: str = ""
    saved_directory: str = ""

    @property
    def netns_path(self) -> str:
        """Where this process can open CNI_NETNS."""
        if self.caller is None:
            return self.netns
        return "" if self.caller.netns is None else f"/proc/self/fd/{self.caller.netns}"

    @property
    def allows_nodes_netns(self) -> bool:
        return self.env.get("CNI_NETNS_OVERRIDE", "").lower() in ("1", "true")

    @property
    def on_windows(self) -> bool:
        return self.hns_client is not None or sys.platform == "win32"

    @property
    def sandbox_id(self) -> str:
        """The ID of the pod's sandbox.

        Docker on Windows also calls for a pod's other containers, and then names the sandbox.
        """
        kind, colon, sandbox = self.netns.partition(":")
        if not (self.on_windows and colon and kind == "container"):
            return self.owner.container_id
        if not re.fullmatch(_NAME, sandbox):
            raise _invalid("CNI_NETNS", self.netns, f"names a container, which {_NAME_RULE}")
        return sandbox

    @property
    def is_workload(self) -> bool:
        return self.sandbox_id != self.owner.container_id

    def warn(self, message: str) -> None:
        self.log.append(f"warning: {message}")

    def args(self) -> Field:
        pairs = [pair.partition("=") for pair in self.env.get("CNI_ARGS", "").split(";") if pair]
        for key, equals, _ in pairs:
            if not equals:
                raise CniError(Code.INVALID_ENVIRONMENT, f"CNI_ARGS: {key!r:.100} is not KEY=value")
        return Field({key: value for key, _, value in pairs}, "CNI_ARGS")

    def previous_result(self) -> Result:
        return result.parse(self.config["prevResult"])

    def valid_attachments(self) -> set[Owner] | None:
        """What GC must keep, or None if the runtime did not say. A null list is an empty one."""
        keys = {key.lower() for key in self.config.mapping()}
        for key in ("cni.dev/valid-attachments", "cni.dev/attachments"):
            if key in keys:
                return {
                    Owner(item["containerID"].required().text(), item["ifname"].required().text())
                    for item in self.config[key].items()
                }
        return None


class Plugin(Protocol):
    def add(self, request: Request) -> Result: ...
    def delete(self, request: Request) -> None: ...
    def check(self, request: Request) -> None: ...
    def gc(self, request: Request, keep: set[Owner]) -> None: ...
    def status(self, request: Request) -> None: ...


def is_interface_name(name: str) -> bool:
    # The kernel reads % as a pattern, and would choose a name of its own.
    plain = name.isprintable() and re.fullmatch(r"[^/:%\s]+", name) and name not in (".", "..")
    return bool(plain) and len(os.fsencode(name)) <= 15


def check_environment(env: Mapping[str, str]) -> None:
    command = env.get("CNI_COMMAND", "")
    if command not in _COMMANDS:
        raise _invalid("CNI_COMMAND", command, f"must be one of {', '.join(_COMMANDS)}, VERSION")
    _, needed = _COMMANDS[command]
    if missing := [name for name in needed if not env.get(name)]:
        raise CniError(Code.INVALID_ENVIRONMENT, f"{command} needs {' and '.join(missing)}")
    if needed and not re.fullmatch(_NAME, env["CNI_CONTAINERID"]):
        raise _invalid("CNI_CONTAINERID", env["CNI_CONTAINERID"], _NAME_RULE)
    if needed and not is_interface_name(env["CNI_IFNAME"]):
        raise _invalid("CNI_IFNAME", env["CNI_IFNAME"], _IFNAME_RULE)


@lru_cache(maxsize=4)
def read_config(command: str, stdin: bytes) -> Field:
    limit = limits.LARGEST_ADD if command == "ADD" else limits.LARGEST_CALL
    return Field(text.parse_json(stdin, "the network config", limit))


def version_of(config: Field) -> str:
    version = config["cniVersion"].text("0.1.0")
    if version not in VERSIONS:
        message = f"cniVersion {version!r:.100} is not supported"
        raise CniError(Code.INCOMPATIBLE_VERSION, message, f"supported: {', '.join(VERSIONS)}")
    return version


def parse(
    env: Mapping[str, str], config: Field, log: list[str], hns_client: HnsClient | None
) -> Request:
    command, version = env["CNI_COMMAND"], version_of(config)
    since, _ = _COMMANDS[command]
    if not at_least(version, since):
        message = f"{command} needs cniVersion {since} or later, and the config has {version}"
        raise CniError(Code.INCOMPATIBLE_VERSION, message)
    network = config["name"].required().text()
    if not re.fullmatch(_NAME, network):
        raise config["name"].error(f"{network!r:.100} {_NAME_RULE}")
    owner = Owner(env.get("CNI_CONTAINERID", ""), env.get("CNI_IFNAME", ""))
    netns = env.get("CNI_NETNS", "")
    request = Request(command, version, network, owner, netns, config, env, log, hns_client)
    _check_file_names(request)
    return request


def _check_file_names(request: Request) -> None:
    config, ipam = request.config, request.config["ipam"]
    for field in (config["dataDir"], config["subnetFile"], ipam["dataDir"], ipam["resolvConf"]):
        if isinstance(field.value, str) and len(field.value) > limits.LONGEST_PATH:
            raise field.error(f"the path is longer than the limit of {limits.LONGEST_PATH:,}")
    if request.on_windows and re.fullmatch(_DEVICE, request.network):
        raise config["name"].error(f"{request.network!r} {_DEVICE_RULE}")
    if request.on_windows and re.fullmatch(_DEVICE, request.sandbox_id):
        variable = "CNI_NETNS" if request.is_workload else "CNI_CONTAINERID"
        raise _invalid(variable, request.env[variable], _DEVICE_RULE)


def _invalid(variable: str, value: str, rule: str) -> CniError:
    return CniError(Code.INVALID_ENVIRONMENT, f"{variable} {value!r:.100} {rule}")
