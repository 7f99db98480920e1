"""Keeps running pods' NAT exceptions in line with NATExceptions and the installed CNI config."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from uuid import UUID

import hns
from cni import files, request, runtime_cache, text
from cni.attach import windows_nat, windows_plan
from cni.config import Field, Prefix
from cni.endpoint import Endpoint
from cni.errors import CniError
from cni.ipam import claims
from cni.ipam.claims import ENDPOINTS_LOCK_SUFFIX
from cni.plugin_types import WINDOWS_TYPES
from cni.plugins import delegate_config, win
from cni.plugins.policies import sparing
from cni.saved_config import load_record
from cni.subnet_env import SubnetEnv
from flannel.backends import sweep
from flannel.model.options import Options
from hns.listing import EndpointListing

log = logging.getLogger(__name__)

_CONFIG_SUFFIXES = (".conf", ".conflist", ".json")
_AFTER_A_CHANGE_SECONDS = 5  # For an ADD that read the old list just before the change.
_RETRY_SECONDS = 60


class PodNat:
    """Updates each pod's OutBoundNAT, and reads it back. `stale` names the pods that are behind."""

    def __init__(self, client: hns.Client, network: str, options: Options) -> None:
        self._client, self._name, self._options = client, network, options
        self._installed: Field | None = None  # The CNI config's first plugin.
        self._complaint = ""
        self._inputs: object = None
        self._due_at = 0.0
        self._up_to_date: set[UUID] = set()
        self.stale: dict[str, str] | None = None  # None while it is not known.
        self.writes = 0

    def follow(self, network: hns.Network, lease: SubnetEnv, exceptions: Sequence[Prefix]) -> None:
        """Raises nothing, since trouble with running pods must not keep new pods from starting."""
        complaint = self._read_installed(lease)
        try:
            # The last good config outlasts a file that is amiss. Without one, nothing is known.
            if self._installed or not complaint:
                self._update_if_due(network, lease, exceptions)
        except (hns.HnsError, OSError) as error:
            self.stale, complaint = None, f"the NAT exceptions: {error}"
        if complaint and complaint != self._complaint:
            log.warning("running pods do not follow %s", complaint)
        self._complaint = complaint

    def _read_installed(self, lease: SubnetEnv) -> str:
        """Returns what is wrong with the file."""
        path = directory = self._options.cni_conf_dir
        try:
            names = sorted(files.names_in(directory)) if directory else []
            paths = (os.path.join(directory, n) for n in names if n.endswith(_CONFIG_SUFFIXES))
            if path := next(filter(os.path.isfile, paths), ""):  # The runtime uses only the first.
                document = Field(text.parse_json(files.read(path) or b"", "it"))
                first = (document["plugins"].items() or [document])[0]
                shared = {key: document[key].value for key in ("name", "cniVersion")}
                plugin = Field(first.replaced(shared))
                if plugin["name"].text() == self._name:
                    self._read(self._delegate(plugin, lease))
                    self._installed = plugin
        except (OSError, CniError) as error:
            return f"{path}: {error}"
        return ""

    def _update_if_due(
        self, network: hns.Network, lease: SubnetEnv, exceptions: Sequence[Prefix]
    ) -> None:
        inputs = (self._installed and self._installed.value, lease, list(exceptions))
        if has_changed := inputs != self._inputs:
            self._inputs, self._due_at = inputs, 0
            self._up_to_date.clear()
        if time.monotonic() >= self._due_at:
            self._update_pods(network, lease, exceptions)
            pause = _AFTER_A_CHANGE_SECONDS if has_changed else _RETRY_SECONDS
            self._due_at = time.monotonic() + pause

    def _update_pods(
        self, network: hns.Network, lease: SubnetEnv, exceptions: Sequence[Prefix]
    ) -> None:
        suffix, problems = f"_{self._name}", {}
        pods = {
            each.id: each
            for each in EndpointListing(self._client.v1).local()
            if each.network_id == network.id and each.name.endswith(suffix)
        }
        self._up_to_date &= pods.keys()
        waiting = [pod for key, pod in pods.items() if key not in self._up_to_date]
        directories = self._saved_directories() if waiting else []
        for pod in waiting:
            container = pod.name.removesuffix(suffix)
            try:
                config = self._config_for(container, directories, lease, exceptions)
                with suppress(hns.NotFoundError):  # The pod has just been deleted.
                    if config and (problem := self._update(pod, network, config)):
                        problems[container] = problem
            except CniError as error:
                problems[container] = f"cannot be compared with its config: {error}"
        self._report(problems)

    def _update(self, pod: hns.EndpointSummary, network: hns.Network, config: Endpoint) -> str:
        """Returns what is still wrong."""
        held = self._client.endpoint(pod.id)
        if not held.namespace_id and not pod.is_attached:  # Its ADD may still add a policy.
            return ""
        own = [each.address for each in windows_plan.result(held, network, None).ips]
        if difference := windows_nat.difference(held.policies, config, own):
            self.writes += 1
            try:
                # NetworkPolicy's ACLs are written in the same way, under the same lock.
                with files.locked(claims.beside(self._options.subnet_file, ENDPOINTS_LOCK_SUFFIX)):
                    held = self._client.update_endpoint(
                        pod.id, lambda policies: windows_nat.updated(policies, config, own)
                    )
            except hns.UnavailableError:
                raise
            except hns.HnsError as error:
                self._client.endpoint(pod.id)  # Raises if the reason is that the pod has gone.
                return f"{difference}; {error}"
            if left := windows_nat.difference(held.policies, config, own):
                return f"{left}; HNS accepted the update, and did not apply it"
            log.info("updated the NAT exceptions of %s", pod.name)
        self._up_to_date.add(pod.id)
        return ""

    def _config_for(
        self, container: str, directories: list[str], lease: SubnetEnv, exceptions: Sequence[Prefix]
    ) -> Endpoint | None:
        """What the pod's ADD would ask for now. None if its config is not known."""
        records = (load_record(os.path.join(each, container)) for each in directories)
        saved = next((each for each in records if each["name"].value == self._name), None)
        installed = self._installed
        is_flannels = installed is not None and installed["type"].value == "flannel"
        if saved is None:  # Only the flannel plugin saves a config, or applies NATExceptions.
            return self._read(installed) if installed and not is_flannels else None
        config = self._read(
            self._delegate(installed, lease) if installed and is_flannels else saved
        )
        return config and sparing(config, exceptions)

    def _saved_directories(self) -> list[str]:
        found = sweep.locations(self._options.subnet_file, self._options.ipam_dir, [self._name])
        return sorted({each.saved_directory for each in found if each.network == self._name})

    def _delegate(self, plugin: Field, lease: SubnetEnv) -> Field:
        if plugin["type"].text() != "flannel":
            return plugin
        return delegate_config.complete(self._request(plugin), lease)

    def _read(self, config: Field) -> Endpoint | None:
        if (name := config["type"].text()) not in WINDOWS_TYPES:
            return None
        return win.plugin(name).read_config(self._request(config))

    def _request(self, config: Field) -> request.Request:
        return request.parse({"CNI_COMMAND": "ADD"}, config, [], self._client)

    def _report(self, problems: dict[str, str]) -> None:
        cached = runtime_cache.attachments(self._name) if problems else {}
        stale = {
            cached.get(container, runtime_cache.Attachment()).pod or container: problem
            for container, problem in problems.items()
        }
        for pod, problem in stale.items():
            if (self.stale or {}).get(pod) != problem:
                log.warning("pod %s has old NAT exceptions: its list %s", pod, problem)
        self.stale = stale
