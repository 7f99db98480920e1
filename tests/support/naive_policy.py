"""NetworkPolicy read straight from the API's documents, one connection at a time.

This imports nothing from the product, which is held to it.
"""

from ipaddress import ip_address, ip_network


def allows(documents, pod, direction, peer_address, protocol, port):
    """`documents` has lists of pods, namespaces and policies."""
    isolating = [
        policy
        for policy in documents["policies"]
        if policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and direction.title() in _types(policy["spec"])
        and _selects(policy["spec"]["podSelector"], pod)
    ]
    if not isolating:
        return True
    peer = pod_at(documents, peer_address)
    server = pod if direction == "ingress" else peer
    for policy in isolating:
        for rule in policy["spec"].get(direction, []):
            peers, ports = rule.get("from" if direction == "ingress" else "to"), rule.get("ports")
            if peers and not any(_is_peer(documents, policy, p, peer, peer_address) for p in peers):
                continue
            if not ports or any(_is_port(each, server, protocol, port) for each in ports):
                return True
    return False


def pod_at(documents, address):
    for pod in documents["pods"]:
        if pod["spec"].get("hostNetwork") or pod["status"]["phase"] in ("Succeeded", "Failed"):
            continue
        if {"ip": address} in pod["status"].get("podIPs", []):
            return pod
    return None


def _types(spec):
    return spec.get("policyTypes") or ["Ingress"] + (["Egress"] if spec.get("egress") else [])


def _selects(selector, document):
    labels = document["metadata"].get("labels", {})
    results = [labels.get(key) == value for key, value in selector.get("matchLabels", {}).items()]
    for each in selector.get("matchExpressions", []):
        value = labels.get(each["key"])
        by_operator = {
            "In": value in each.get("values", []),
            "NotIn": value not in each.get("values", []),
            "Exists": value is not None,
            "DoesNotExist": value is None,
        }
        results.append(by_operator[each["operator"]])
    return all(results)


def _is_peer(documents, policy, written, pod, address):
    if block := written.get("ipBlock"):
        ranges = [block["cidr"], *block.get("except", [])]
        inside = [ip_address(address) in ip_network(each, strict=False) for each in ranges]
        return inside[0] and not any(inside[1:])
    if pod is None or not _selects(written.get("podSelector", {}), pod):
        return False
    if "namespaceSelector" not in written:
        return pod["metadata"]["namespace"] == policy["metadata"]["namespace"]
    return any(
        each["metadata"]["name"] == pod["metadata"]["namespace"]
        and _selects(written["namespaceSelector"], each)
        for each in documents["namespaces"]
    )


def _is_port(written, server, protocol, port):
    if written.get("protocol", "TCP") != protocol:
        return False
    if "port" not in written:
        return True
    if isinstance(written["port"], int):
        return written["port"] <= port <= written.get("endPort", written["port"])
    declared = [p for c in server["spec"]["containers"] for p in c["ports"]] if server else []
    return {"name": written["port"], "containerPort": port, "protocol": protocol} in declared
