"""The host-local plugin: addresses from ranges, reserved in files on this node."""

import os
from collections.abc import Collection
from functools import partial

from cni import text
from cni.cleanup import Step, attempt_all, undo_on_failure
from cni.config import Address, Field
from cni.errors import CniError, Code, ConfigError
from cni.files import SHORTAGES, names_in
from cni.ipam import locking, ranges, source_vip, store
from cni.ipam.allocation import Allocation, Unavailable
from cni.ipam.occupancy import Occupancy
from cni.ipam.ranges import RangeSet
from cni.limits import LARGEST_SETTINGS
from cni.request import Owner, Request
from cni.result import Dns, Result, at_least, parse_routes

_KNOWN_ARGS = {"IP", "MAC", "IgnoreUnknown"}


class HostLocal:
    """The host-local IPAM plugin: one file for each reserved address, in upstream's format."""

    def add(self, request: Request) -> Result:
        _requested(request, _range_sets(request))  # Refuses a bad call before the lock has a file.
        with (
            locking.attachment_locked(request, locking.Layer.IPAM),
            undo_on_failure(request) as undo,
        ):
            return self.allocate(request, Occupancy(request), undo)

    def allocate(self, request: Request, occupancy: Occupancy, undo: list[Step]) -> Result:
        sets = _range_sets(request)
        requested = _requested(request, sets)
        routes = parse_routes(request.config["ipam"]["routes"])
        dns = _resolv_conf(request.config["ipam"]["resolvConf"])

        def reserve(*, reclaims_torn: bool) -> list[Address]:
            with store.locked(_directory(request)) as files:
                allocation = Allocation(request, sets, files, occupancy)
                chosen = allocation.choose(requested, reclaims_torn=reclaims_torn)
                if occupancy.knows_own_addresses:
                    if not allocation.held:
                        undo.append(partial(store.Store(_directory(request)).unmark, request.owner))
                    files.mark(request.owner)
                for index, address in enumerate(chosen):
                    if address not in allocation.held:
                        undo.append(partial(_release, request, address))
                        files.reserve(address, request.owner, index)
                return chosen

        try:
            chosen = reserve(reclaims_torn=False)
        except Unavailable:
            occupancy.reclaim()
            chosen = reserve(reclaims_torn=True)
        ips = [each.ip_config(address) for each, address in zip(sets, chosen, strict=True)]
        return Result(ips=ips, routes=routes, dns=dns)

    def delete(self, request: Request) -> None:
        directory = _directory(request)
        with locking.attachment_locked(request, locking.Layer.IPAM):
            if not names_in(directory):
                return
            try:
                with store.locked(directory) as files:
                    held = _held_by(request.owner, files)
                    attempt_all([*(partial(files.release, a) for a in held), files.discard_draft])
                    files.unmark(request.owner)
            except OSError as error:
                # A disk that refused this pod's ADD must not refuse its DEL for ever.
                if error.errno in SHORTAGES or _held_by(request.owner, store.Store(directory)):
                    raise

    def check(self, request: Request) -> None:
        sets = _range_sets(request)
        with store.locked(_directory(request)) as files:
            held = _held_by(request.owner, files)
        for each in sets:
            if not any(address in each for address in held):
                message = f"container {request.owner.container_id} holds no address in {each}"
                raise CniError(Code.CHECK_FAILED, message)

    def gc(self, request: Request, keep: set[Owner], in_use: Collection[Address] = ()) -> None:
        # A file with no owner stays: only an endpoint could say whether its address is in use.
        spared = keep | {store.NOBODY}
        spared |= {Owner(owner.container_id, "") for owner in spared}  # As old files have them.
        with store.locked(_directory(request)) as files:
            files.discard_draft()
            attempt_all(
                partial(files.release, address)
                for address, owner in files.owners().items()
                if owner not in spared and not source_vip.is_owner(owner) and address not in in_use
            )
            files.discard_marks(keep | set(files.owners().values()))

    def status(self, request: Request, occupancy: Occupancy | None = None) -> None:
        if request.config["capabilities"]["ipRanges"].flag():
            return  # The ranges come with each ADD.
        sets, occupancy = _range_sets(request), occupancy or Occupancy(request)

        def check_room(reclaimable: Collection[Address]) -> None:
            with store.locked(_directory(request)) as files:
                Allocation(request, sets, files, occupancy).check_room(reclaimable)

        try:
            check_room(())
        except Unavailable:
            check_room(occupancy.reclaimable())


def own_paths(request: Request) -> list[str]:
    resolv_conf = request.config["ipam"]["resolvConf"].text()
    return [_data_directory(request), _directory(request), *filter(None, [resolv_conf])]


def _data_directory(request: Request) -> str:
    return request.config["ipam"]["dataDir"].text(store.DEFAULT_DIRECTORY)


def _directory(request: Request) -> str:
    return os.path.join(_data_directory(request), request.network)


def _range_sets(request: Request) -> list[RangeSet]:
    sets = ranges.parse(request.config)
    if len({each.version for each in sets}) < len(sets) and not at_least(request.version, "0.3.0"):
        raise ConfigError("ipam: two range sets of one family need cniVersion 0.3.0 or later")
    return sets


def _requested(request: Request, sets: list[RangeSet]) -> dict[int, Address]:
    """The addresses that the runtime asks for, by the index of their range set."""
    args = request.args()
    unknown = sorted(args.mapping().keys() - _KNOWN_ARGS)
    if unknown and args["IgnoreUnknown"].text().lower() not in ("1", "true"):
        message = f"CNI_ARGS: unknown keys {', '.join(unknown)}; add IgnoreUnknown=1 to allow them"
        raise CniError(Code.INVALID_ENVIRONMENT, message)
    fields = [
        *filter(None, [args["IP"]]),
        *request.config["args"]["cni"]["ips"].items(ranges.MOST_RANGES),
        *request.config["runtimeConfig"]["ips"].items(ranges.MOST_RANGES),
    ]
    requested: dict[int, Address] = {}
    for field in fields:
        address = field.interface().ip
        index = next((index for index, each in enumerate(sets) if address in each), None)
        if index is None:
            raise field.error(f"{address} is in none of the ranges {', '.join(map(str, sets))}")
        if address == sets[index].ip_config(address).gateway:
            raise field.error(f"{address} is the gateway")
        if requested.setdefault(index, address) != address:
            raise field.error(f"{address} and {requested[index]} are from the same range set")
    return requested


def _held_by(wanted: Owner, files: store.Store) -> list[Address]:
    return files.held_by(wanted) or files.held_by(Owner(wanted.container_id, ""))  # Or old style.


def _release(request: Request, address: Address) -> None:
    with store.locked(_directory(request)) as files:
        if files.owner(address) == request.owner:
            files.release(address)


def _resolv_conf(path: Field) -> Dns:
    if not path:
        return Dns()
    try:
        lines = [line.split() for line in text.read(path.text(), LARGEST_SETTINGS).splitlines()]
    except OSError as error:
        raise path.error(f"cannot read {path.value}: {error.strerror}") from error

    def values(keyword: str) -> list[list[str]]:
        return [words[1:] for words in lines if len(words) > 1 and words[0] == keyword]

    return Dns(
        nameservers=[words[0] for words in values("nameserver")],
        domain=next((words[0] for words in reversed(values("domain"))), ""),
        search=[word for words in values("search") for word in words],
        options=[word for words in values("options") for word in words],
    )
