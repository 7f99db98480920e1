"""What a pod needs of its bridge, checked before anything is changed."""

from cni.attach.linux_plan import Plan
from cni.endpoint import LinuxLink, covers
from cni.errors import ConfigError
from cni.request import Request
from vxlan import bridge
from vxlan.links import Link
from vxlan.netlink import Socket


def checked(
    host: Socket, request: Request, link: LinuxLink, plan: Plan, switch: Link | None
) -> bridge.Gateways:
    # flannel tells its delegate the cluster's network as a route, or as ipMasqNetwork.
    known = [route.destination for route in plan.routes if route.destination.prefixlen]
    if named := request.config["ipMasqNetwork"]:
        known.append(named.prefix())
    networks = []
    for subnet in (gateway.network for gateway in plan.gateways):
        around = [each for each in known if each != subnet and covers(each, subnet)]
        networks.append(max(around, key=lambda each: each.prefixlen, default=subnet))
    gateways = bridge.Gateways(plan.gateways, networks, link.force_address)
    own = [ip.address for ip in plan.ips]
    if switch and (problem := bridge.conflict(host, switch, gateways, own)):
        raise ConfigError(f'{problem}; give pods a "bridge" or a subnet of their own')
    return gateways
