"""Running pods' nftables rules, in a rollback to a version that knows only base chains.

That version's DEL would not find a pod in the maps. The host port would stay taken, and would lead
to the next pod with the address.
"""

from collections.abc import Iterator

from cni import daemon_status, files
from cni.attach import linux_table
from cni.attach.linux_table import PodTable
from flannel.errors import SetupError
from flannel.tools.install import Step
from vxlan.firewall import pod_base_chains
from vxlan.firewall.pod_nat import GUARD, POD_TABLE


def steps(subnet_file: str, *, restarts_flanneld: bool) -> Iterator[Step]:
    """These must follow the switch of the launchers and of flanneld, which both write the maps."""
    table = PodTable()
    is_running = not restarts_flanneld and files.is_locked(daemon_status.lock_beside(subnet_file))
    if is_running and table.pods():
        raise SetupError("flanneld is running, and would undo the rollback of pods' rules; stop it")
    for key in sorted(table.unrecorded.keys() - linux_table.dead_among(table.unrecorded)):
        problem = f"{table.unrecorded[key].holder} has lost its record in {table.records.directory}"
        raise SetupError(f"{problem}, so its rules cannot be rolled back; delete that pod first")
    # Also with no pod, since one may come before the launchers have switched.
    yield Step(f"rewrite the table {POD_TABLE.name} for the earlier version", _rewrite)


def _rewrite() -> None:
    """The records stay, so that a later upgrade restores each pod's rules whole."""
    if not PodTable().pods():
        return
    with linux_table.locked() as table:
        live = sorted(table.pods() - linux_table.dead_among(table.pods()))
        pods = [record.nat for key in live if (record := table.record(key))]
        chains = {name: c for pod in pods for name, c in pod_base_chains.chains(pod).items()}
        if table.records.localnet_links() or any(any(pod.served_on_localhost()) for pod in pods):
            chains[GUARD] = pod_base_chains.LOOPBACK_GUARD
        removal = [f"{verb} table {POD_TABLE}" for verb in ("add", "delete")]
        POD_TABLE.run(removal + POD_TABLE.definitions(chains, {}) if chains else removal)
