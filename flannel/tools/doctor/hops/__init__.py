"""A pod's packet on a Linux node, hop by hop: pod, veth, bridge, routes, firewall and tunnel.

`attachment`, `routing` and `filters` read what the kernel holds, and so can name a cause. `packets`
then sends real packets and watches them pass, and so finds what none of those knows to look for.
"""
