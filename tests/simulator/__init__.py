"""A stateful stand-in for Windows' Host Networking Service.

`model` is the service, on a host that is in memory (`host`) or a Linux namespace (`kernel`).
`in_process` offers it as C functions to this interpreter, and `server` with the C files as real DLL
exports under Wine. It is written from hcsshim's source and Microsoft's reference, shares no code
with the product, and has never been compared with a real HNS.
"""
