"""The address that kube-proxy on a Windows overlay sends Service traffic from."""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import NamedTuple

from cni import files
from cni.config import Address, Prefix
from cni.errors import CniError, Code
from cni.ipam import claims, store
from cni.ipam.claims import Claims
from cni.request import Owner, Request

SUFFIX = ".source-vip"  # Beside subnet.env, for plugins that use another store.
# Made-up owners: RKE2's, which it reads the store for, and that of k3s and Microsoft's scripts.
OWNER, _DUMMY = Owner("kube-proxy", "source-vip"), Owner("dummy", "dummy")
_K3S_STORE = "vxlan0"  # Whatever network its pods are on.


def is_owner(owner: Owner) -> bool:
    """Whether a reservation's owner is the source VIP. Old files name no interface."""
    return any(owner in (each, Owner(each.container_id, "")) for each in (OWNER, _DUMMY))


def known_to(request: Request) -> set[Address]:
    """The source VIP, wherever it is reserved. The pods' store need not be the daemon's."""
    own = request.config["ipam"]["dataDir"].text(store.DEFAULT_DIRECTORY)
    found = set(filter(None, [noted(claims.subnet_file(request))]))
    found.update(_held_in(own, _K3S_STORE))
    if own != store.DEFAULT_DIRECTORY:  # Other installers reserve it here.
        for network in (_K3S_STORE, request.network):
            found.update(_held_in(store.DEFAULT_DIRECTORY, network))
    return found


def noted(subnet_file: str) -> Address | None:
    content = files.read(claims.beside(subnet_file, SUFFIX)) or b""
    return store.parse_name(content.decode(errors="replace").strip())


def forget(subnet_file: str) -> None:
    files.remove(claims.beside(subnet_file, SUFFIX))


class InUse(NamedTuple):
    by_pods: Collection[Address]
    by_any: Collection[Address]  # kube-proxy makes an endpoint for its VIP.


def reserve(
    data_directory: str,
    network: str,
    subnet_file: str,
    subnet: Prefix,
    look: Callable[[], InUse],
    earlier: Address | None = None,
) -> Address:
    """Adopt a reservation, or else make one: of the earlier VIP, if that is free."""
    files.make_directories(os.path.dirname(subnet_file))
    shared = claims.shared_directory(subnet_file, is_on_node=sys.platform == "win32")
    claim = Claims([shared, data_directory])
    with store.locked(os.path.join(data_directory, network)) as held, claim:
        earlier, owners = earlier or noted(subnet_file), held.owners()
        for address in _among(owners):
            if address not in subnet and owners[address] == OWNER:
                held.release(address)  # RKE2 would find it, and hand it to kube-proxy.
        if adopted := [address for address in _among(owners) if address in subnet]:
            chosen = earlier if earlier and earlier in adopted else adopted[0]
        else:
            known = [a for a in (earlier, *_held_in(data_directory, _K3S_STORE)) if a]
            chosen = _choose(subnet, known, owners, claim, look)
            held.reserve(chosen, OWNER, 0)
        if noted(subnet_file) != chosen:
            files.replace(claims.beside(subnet_file, SUFFIX), f"{chosen}\n".encode(), 0o644)
        return chosen


def _choose(
    subnet: Prefix,
    known: list[Address],
    reserved: Collection[Address],
    claim: Claims,
    look: Callable[[], InUse],
) -> Address:
    in_use = InUse((), ())

    def is_free(address: Address) -> bool:
        return address not in (in_use.by_pods if address in known else in_use.by_any)

    for address in chain((each for each in known if each in subnet), subnet.hosts()):
        if address == subnet[1] or address in reserved or not is_free(address):
            continue
        if claim.take(address):
            in_use = look()  # After the claim, so that a pod which has just got it shows.
            if is_free(address):
                return address
    raise CniError(Code.TRY_AGAIN_LATER, f"{subnet} has no free address for the source VIP")


def _held_in(data_directory: str, network: str) -> list[Address]:
    return _among(store.Store(os.path.join(data_directory, network)).owners())


def _among(owners: Mapping[Address, Owner]) -> list[Address]:
    return sorted((address for address, owner in owners.items() if is_owner(owner)), key=int)
