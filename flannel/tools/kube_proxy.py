"""kube-proxy's configuration on Windows, which must name the HNS network and the source VIP."""

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

import hns
from cni import files
from cni.config import Field
from flannel.backends.windows.reservations import reserve_source_vip
from flannel.inputs.reading import parse_yaml, read_yaml, reading
from flannel.tools.readiness import Ready

_KIND = "KubeProxyConfiguration"


def settings(
    ready: Ready, client: hns.Client, ipam_directory: str, subnet_file: str
) -> dict[str, str]:
    """The `winkernel` keys. The VIP is reserved here if the daemon, being Go's, has not done it."""
    network, subnet = ready.network, ready.subnet
    assert network is not None
    if network.type.lower() != "overlay":
        return {"networkName": network.name}
    address = reserve_source_vip(client, ipam_directory, network.name, subnet_file, subnet)
    return {"networkName": network.name, "sourceVip": str(address)}


def render(winkernel: Mapping[str, str]) -> str:
    head = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": _KIND, "mode": "kernelspace"}
    return yaml.safe_dump({**head, "winkernel": dict(winkernel)}, sort_keys=False)


def update(path: str, winkernel: Mapping[str, str]) -> bool:
    """Set the keys in a YAML or JSON file, keeping its comments. Returns whether it changed."""
    with reading(path):
        content = read_yaml(path)
        document = Field(parse_yaml(content))
        if (kind := document["kind"].text()) != _KIND:
            raise document["kind"].error(f"{kind!r} must be {_KIND}")
        # kube-proxy matches keys by case, so Field's tolerance would mislead here.
        held = Field(document.mapping().get("winkernel"), "winkernel").mapping()
        wanted = {**document.mapping(), "winkernel": {**held, **winkernel}}
        if wanted == document.value:
            return False
        edited = _edited(content, winkernel, wanted)
        if not _means(edited, wanted):
            raise document["winkernel"].error(
                "cannot be edited in place; write it out without anchors"
            )
    target = os.path.realpath(path)
    files.replace(target, edited.encode(), stat.S_IMODE(os.stat(target).st_mode), durable=True)
    return True


def _edited(content: str, winkernel: Mapping[str, str], wanted: object) -> str:
    with suppress(ValueError):
        json.loads(content)
        return json.dumps(wanted, indent=2) + "\n"  # JSON has no comments to keep.
    with suppress(yaml.YAMLError):
        for key, value in winkernel.items():
            content = _with_value(content, yaml.compose(content), ["winkernel", key], value)
    return content


def _with_value(content: str, node: Any, keys: list[str], value: str) -> str:
    """Splice the value into the text, as JSON, which YAML reads in any context."""
    is_filled_mapping = isinstance(node, yaml.MappingNode) and node.value
    if not keys or not is_filled_mapping:
        start, end = node.start_mark.index, node.end_mark.index
        space = " " if start == end else ""
        return f"{content[:start]}{space}{_nested(keys, value)}{content[end:]}"
    for key, child in reversed(node.value):
        if key.value == keys[0]:
            return _with_value(content, child, keys[1:], value)
    first, entry = node.value[0][0].start_mark, _nested(keys[1:], value)
    if node.flow_style:
        added = f'"{keys[0]}": {entry}, '
    else:
        newline = "\r\n" if "\r\n" in content else "\n"
        added = f"{keys[0]}: {entry}{newline}{' ' * first.column}"
    return f"{content[: first.index]}{added}{content[first.index :]}"


def _nested(keys: list[str], value: str) -> str:
    return f'{{"{keys[0]}": {_nested(keys[1:], value)}}}' if keys else json.dumps(value)


def _means(content: str, wanted: object) -> bool:
    try:
        return bool(yaml.safe_load(content) == wanted)
    except yaml.YAMLError:
        return False
