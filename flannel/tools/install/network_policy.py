"""NetworkPolicy's part in `install`, a rollback and `uninstall`."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import hns
from cni import policy_gate
from flannel.clients import kubeconfig
from flannel.clients.kubernetes import ApiError
from flannel.clients.kubernetes_types import Resource
from flannel.errors import FlannelError, SetupError
from flannel.policy import objects, switch
from flannel.tools.install import Step
from flannel.tools.install.versions import Version

_FLAG = "--network-policy=True"  # As `flags.for_service` spells it.
_FORBIDDEN = 403
_NEEDED: tuple[Resource[Any], ...] = (objects.PODS, objects.NAMESPACES, objects.POLICIES)


def daemon_flags(path: str | None, *, turns_off: bool) -> list[str]:
    """`path` is empty for flanneld's own credentials, and None to leave things as they are."""
    if path is None:
        return ["--network-policy=false"] if turns_off else []
    return [_FLAG, *([f"--network-policy-kubeconfig={os.path.abspath(path)}"] if path else [])]


def check(daemon: argparse.Namespace, *, is_chosen: bool) -> None:
    """Refuse a flanneld that would open the pods unasked, or that would no longer start."""
    if not daemon.network_policy:
        if not is_chosen and policy_gate.enforcing_program(daemon.subnet_file) == switch.FLANNELD:
            remedy = "pass --network-policy=KUBECONFIG to keep it, or --no-network-policy"
            raise SetupError(f"NetworkPolicy is on, and this would turn it off; {remedy}")
    # The service loads br_netfilter, so only a module that is loaded can be judged.
    elif sys.platform == "linux" and os.path.exists("/proc/sys/net/bridge"):
        from flannel.policy.linux import LinuxEnforcer

        with closing(LinuxEnforcer()) as enforcer:
            enforcer.check()


def cautions(daemon: argparse.Namespace) -> Iterator[str]:
    """Refuse credentials with which the enforcer would keep every pod from starting."""
    path, refused = daemon.network_policy_kubeconfig or daemon.kubeconfig_file, []
    with kubeconfig.connect(path, daemon.kube_api_url) as api:
        for resource in _NEEDED:
            try:
                next(api.list(resource, "pyflannel-matches-nothing"), None)
            except ApiError as error:
                if error.status != _FORBIDDEN:
                    yield f"NetworkPolicy's permissions are not checked: {error}"
                    return
                refused.append(resource.plural)
    if refused:
        raise SetupError(
            f"NetworkPolicy needs the permission to list and watch {', '.join(refused)}, which "
            f"{path} lacks; pass --network-policy=KUBECONFIG, as docs/network-policy.md shows"
        )


def check_rollback(
    subnet_file: str, version: Version, now: Sequence[str], then: Sequence[str]
) -> None:
    """A rollback must neither open the pods nor leave rules that nothing keeps up to date."""
    has_gate = (version.lib / "cni/policy_gate.py").exists()
    if policy_gate.is_on(subnet_file) and (not has_gate or (_FLAG in now and _FLAG not in then)):
        remedy = "turn it off first, as with `pyflannel install --no-network-policy`"
        raise SetupError(f"NetworkPolicy is on, and {version.build} did not enforce it; {remedy}")


def removal(subnet_file: str, client: hns.Client | None, *, stops_flanneld: bool) -> list[Step]:
    if not policy_gate.is_on(subnet_file):
        return []
    program = policy_gate.enforcing_program(subnet_file)
    if switch.is_running(subnet_file) and not (stops_flanneld and program == switch.FLANNELD):
        raise FlannelError(f"`{program}` is enforcing NetworkPolicy; stop it first")
    return [Step("remove NetworkPolicy's rules", partial(switch.turn_off, subnet_file, client))]
