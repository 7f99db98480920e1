# Prometheus alert rules for pyflannel. docs/monitoring.md explains the metrics.
groups:
  - name: pyflannel
    rules:
      - alert: FlannelDown
        expr: up == 0 and on (job, instance) max_over_time(flannel_build_info[1h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: flanneld on {{ $labels.instance }} does not answer. Nothing repairs this node.
      - alert: FlannelNotReady
        expr: flannel_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: flanneld on {{ $labels.instance }} is not ready. Run `pyflannel status` there.
      - alert: FlannelTunnelDown
        # A single peer that is switched off is Kubernetes' to report, and raises no alert here.
        expr: |
          sum without (result) (flannel_probed_peers{result="answered"}) == 0
          and sum without (result) (flannel_probed_peers{result=~"blocked|unreachable"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} reaches no peer through the pod network.
            Run `pyflannel doctor --probe` there.
      - alert: FlannelPeerBlocked
        expr: count by (job, peer) (flannel_silent_peer{result="blocked"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.peer }} answers at its own address, and not through the pod network.
      - alert: FlannelPeerFaulty
        expr: max by (job, kind) (flannel_peer_faults) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            A node's lease has the fault {{ $labels.kind }}. Run `pyflannel status --cluster`.
      - alert: FlannelCallsFailing
        expr: |
          sum without (result) (increase(flannel_cni_call_seconds_count{result!="ok"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The plugins' {{ $labels.command }} keeps failing on {{ $labels.instance }}.
      - alert: FlannelAddressesLow
        expr: |
          flannel_addresses_available
          < ignoring (family) group_left flannel_addresses_in_use / 9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has {{ $value }} addresses left for pods.'
      - alert: FlannelAddressesLeaked
        expr: flannel_addresses_leaked > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Dead pods on {{ $labels.instance }} keep their addresses. Run `pyflannel ipam`.
      - alert: FlannelLostPods
        expr: flannel_lost_pods > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.instance }} have lost their interface. Delete those pods.
      - alert: FlannelTunnelSenderRefused
        expr: flannel_tunnel_refused_senders > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} drops VXLAN packets from a host that is no node.
            flanneld's log names the host.
