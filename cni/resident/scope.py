"""Which calls the server may take, and the paths on which it must agree with their callers."""

import sys
from collections.abc import Mapping

from cni import request
from cni.errors import CniError
from cni.external import ExternalPlugin
from cni.ipam import claims, host_local, known_stores
from cni.ipam.locking import Layer, uses_host_local
from cni.plugins import flannel
from cni.request import Request
from cni.resident.launcher import SERVED

_LAYERS = {"flannel": Layer.DELEGATOR, "host-local": Layer.IPAM}


class Declined(Exception):
    """The launcher is to do the work itself."""


def paths(plugin: str, env: Mapping[str, str], stdin: bytes, *, has_netns: bool) -> list[str]:
    try:
        request.check_environment(env)
        call = request.parse(env, request.read_config(env["CNI_COMMAND"], stdin), [], None)
        return list(dict.fromkeys(_paths(plugin, call, has_netns)))
    except (CniError, OSError) as error:
        raise Declined(str(error)) from error


def _paths(plugin: str, call: Request, has_netns: bool) -> list[str]:
    # A GC whose launcher was killed would go on, and take new pods for stale ones.
    if call.command.encode() not in SERVED:
        raise Declined(f"{call.command} is left to the launcher")
    found: list[str] = []
    if sys.platform == "linux":
        found.append("/proc/self/ns/net")
        if plugin != "host-local" and call.command in ("ADD", "CHECK") and not has_netns:
            raise Declined("the launcher could not open CNI_NETNS")
    if plugin == "loopback":  # It keeps no files.
        return found
    steps = [(call, _LAYERS.get(plugin, Layer.INTERFACE))]
    if plugin == "flannel":
        found += flannel.own_paths(call)
        for delegate, its_call in flannel.possible_delegates(call):
            if isinstance(delegate, ExternalPlugin):
                raise Declined("the delegate is another program")
            steps.append((its_call, Layer.INTERFACE))
    elif plugin != "host-local":
        found.append(claims.beside(claims.subnet_file(call), known_stores.SUFFIX))
    if plugin != "host-local":
        found.append(claims.SHARED_DIRECTORY)
    for step, layer in steps:
        if not uses_host_local(step, layer):  # Then there is no attachment lock either.
            raise Declined("the IPAM is not host-local")
        found += host_local.own_paths(step)
    return found
