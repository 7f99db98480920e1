"""kube-proxy's configuration on Windows, which must name the HNS network and the source VIP."""

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

import hns
from cni import files, policy_gate
from cni.config import Field
from cni.errors import ConfigError
from flannel.backends.windows.reservations import reserve_source_vip
from flannel.inputs.reading import parse_yaml, read_yaml, reading
from flannel.tools.readiness import Ready

_KIND = "KubeProxyConfiguration"


class Edit(NamedTuple):
    content: str
    changes: list[str]  # As in "mode to kernelspace".


def settings(
    ready: Ready, client: hns.Client, ipam_directory: str, subnet_file: str, *, dsr: bool = False
) -> dict[str, Any]:
    """The `winkernel` keys. The VIP is reserved here if the daemon, being Go's, has not done it."""
    network, subnet = ready.network, ready.subnet
    assert network is not None
    found: dict[str, Any] = {"networkName": network.name}
    if network.type.lower() == "overlay":
        address = reserve_source_vip(client, ipam_directory, network.name, subnet_file, subnet)
        found["sourceVip"] = str(address)
    # Without DSR, a Service hides its client's address from NetworkPolicy.
    if (dsr or policy_gate.is_on(subnet_file)) and client.version().supports("DSR"):
        found["enableDSR"] = True
    return found


def keys(winkernel: Mapping[str, Any]) -> dict[str, Any]:
    """All that we set. On Windows, kube-proxy refuses to start in any other mode."""
    return {"mode": "kernelspace", "winkernel": dict(winkernel)}


def render(wanted: Mapping[str, Any]) -> str:
    head = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": _KIND}
    return yaml.safe_dump({**head, **wanted}, sort_keys=False)


def update(path: str, wanted: Mapping[str, Any]) -> list[str]:
    """Set the keys in the file. Returns what changed."""
    content, changes = edited(path, wanted)
    if changes:
        target = os.path.realpath(path)
        files.replace(target, content.encode(), stat.S_IMODE(os.stat(target).st_mode), durable=True)
    return changes


def edited(path: str, wanted: Mapping[str, Any]) -> Edit:
    """The text of a YAML or JSON file with these keys set, and its comments kept."""
    with reading(path):
        content = read_yaml(path)
        document = Field(parse_yaml(content))
        if (kind := document["kind"].text()) != _KIND:
            raise document["kind"].error(f"{kind!r} must be {_KIND}")
        # kube-proxy matches keys by case, so Field's tolerance would mislead here.
        held = document.mapping()
        merged, differing = dict(held), dict[tuple[str, ...], str]()
        for key, value in wanted.items():
            if isinstance(value, dict):
                section = Field(held.get(key), key).mapping()
                merged[key] = {**section, **value}
                differing |= {(key, k): v for k, v in value.items() if section.get(k) != v}
            elif held.get(key) != value and (key != "mode" or held.get(key)):  # No mode is right.
                merged[key] = differing[(key,)] = value
        if differing and not _means(content := _with_values(content, differing, merged), merged):
            raise ConfigError("it cannot be edited in place; write it out without anchors")
    return Edit(content, [f"{'.'.join(at)} to {value}" for at, value in differing.items()])


def _with_values(content: str, values: Mapping[tuple[str, ...], str], merged: object) -> str:
    with suppress(ValueError):
        json.loads(content)
        return json.dumps(merged, indent=2) + "\n"  # JSON has no comments to keep.
    with suppress(yaml.YAMLError):
        for at, value in values.items():
            content = _with_value(content, yaml.compose(content), list(at), value)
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
