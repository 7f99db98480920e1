"""Where public reports of real HNS disagree, or say nothing. Our code must suit either way."""

from typing import Literal, NamedTuple

from hns.testing.documents import BAD_PARAMETER, NO_ADAPTER


class Behaviour(NamedTuple):
    bridge_address_is_v1_only: bool = False  # It has ManagementIP, and no ProviderAddress policy.
    v1_fails_by_hresult: bool = False  # As well as by its reply.
    has_one_not_found_code: bool = False  # And not one for each kind of object.
    virtual_adapter_error: int = NO_ADAPTER
    shows_own_policies: bool = False  # L2Driver or EncapOverhead, among an endpoint's.
    update_keeps_other_types: bool = False  # Or it replaces an endpoint's whole list.
    chosen_mac: Literal["ignored", "taken", "refused"] = "ignored"
    deletes_from_namespace: bool = True  # Or it refuses an endpoint that is still in one.
    reboot_keeps_management_ip: bool = False  # On a network that has lost its switch.


USUAL = Behaviour()
OTHER = Behaviour(
    bridge_address_is_v1_only=True,
    v1_fails_by_hresult=True,
    has_one_not_found_code=True,
    virtual_adapter_error=BAD_PARAMETER,
    shows_own_policies=True,
    update_keeps_other_types=True,
    chosen_mac="taken",
    deletes_from_namespace=False,
    reboot_keeps_management_ip=True,
)
