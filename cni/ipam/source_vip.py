"""The address that kube-proxy on a Windows overlay sends Service traffic from."""

import os
from collections.abc import Collection, Mapping

from cni.config import Address, Prefix
from cni.errors import CniError, Code
from cni.ipam import store
from cni.request import Owner

# Made-up owners: RKE2's, which it reads the store for, and that of k3s and Microsoft's scripts.
OWNER, _DUMMY = Owner("kube-proxy", "source-vip"), Owner("dummy", "dummy")
_K3S_STORE = "vxlan0"  # Whatever network its pods are on.


def is_owner(owner: Owner) -> bool:
    """Old files name no interface."""
    return any(owner in (each, Owner(each.container_id, "")) for each in (OWNER, _DUMMY))


def held_by_k3s(data_directory: str) -> list[Address]:
    return _among(store.Store(os.path.join(data_directory, _K3S_STORE)).owners())


def reserve(
    data_directory: str,
    network: str,
    subnet: Prefix,
    in_use: Collection[Address],
    earlier: Address | None = None,
) -> Address:
    """Adopt a reservation, or else make one: of `earlier` if it is free, and never of `in_use`."""
    with store.locked(os.path.join(data_directory, network)) as files:
        owners = files.owners()
        for address in _among(owners):
            if address not in subnet and owners[address] == OWNER:
                files.release(address)  # RKE2 would find it, and hand it to kube-proxy.
        if held := [address for address in _among(owners) if address in subnet]:
            return earlier if earlier and earlier in held else held[0]
        # These may be in use, by the endpoint that kube-proxy makes for its VIP.
        known = [a for a in (earlier, *held_by_k3s(data_directory)) if a and a in subnet]
        fresh = (a for a in subnet.hosts() if a != subnet[1] and a not in in_use)
        for candidates in (known, fresh):
            if chosen := next((a for a in candidates if a not in owners), None):
                files.reserve(chosen, OWNER, 0)
                return chosen
    raise CniError(Code.TRY_AGAIN_LATER, f"{subnet} has no free address for the source VIP")


def _among(owners: Mapping[Address, Owner]) -> list[Address]:
    return sorted((address for address, owner in owners.items() if is_owner(owner)), key=int)
