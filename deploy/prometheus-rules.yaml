# Alerting rules for Prometheus. Name this file under `rule_files`. docs/guides/monitoring.md has the metrics.
# They expect a scrape job that is called `gateway`, with each gateway as a target.
groups:
  - name: gateway
    rules:
      - alert: GatewayDown
        expr: up{job="gateway"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The gateway {{ $labels.instance }} cannot be scraped"}

      - alert: GatewayLogUnwritable
        expr: gateway_audit_writable == 0 or gateway_audit_displaced == 1
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "The gateway {{ $labels.instance }} cannot write its audit log"}

      - alert: GatewayUnrecordedRequests
        expr: sum(increase(gateway_audit_unrecorded_requests_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Requests got no row in the audit log"}

      - alert: GatewayDiskLow
        expr: gateway_audit_disk_free_bytes < 1e9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The audit log of {{ $labels.instance }} has less than 1 GB left"}

      # A rest is broken by tries, so it may be over at the moment of a scrape.
      - alert: GatewayUpstreamDown
        expr: max by (upstream) (max_over_time(gateway_upstream_state{state=~"down|resting"}[1m])) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The upstream {{ $labels.upstream }} is down"}

      - alert: GatewayRequestsFailing
        expr: |
          sum(rate(gateway_requests_total{outcome=~"failed|truncated|interrupted"}[5m]))
            / sum(rate(gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "More than 5% of requests are failing"}

      - alert: GatewayQueueStuck
        expr: sum by (upstream) (gateway_upstream_waiting_requests) > 0
        for: 15m
        labels: {severity: info}
        annotations: {summary: "Requests have been waiting for {{ $labels.upstream }} for 15 minutes"}

      # A new series starts at 1, which `increase` does not see.
      - alert: GatewayBudgetReached
        expr: |
          count by (owner, name, scope, period, percent) (
            increase(gateway_budget_thresholds_total[15m]) > 0
            or (gateway_budget_thresholds_total unless last_over_time(gateway_budget_thresholds_total[1h] offset 15m))
          )
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.owner }} {{ $labels.name }} has reached {{ $labels.percent }}% of a budget"
