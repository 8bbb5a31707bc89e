# For `promtool test rules`. A value stands for a minute, and a case without `exp_alerts` expects silence.
rule_files: [../../../deploy/prometheus-rules.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="gateway", instance="a"}', values: 1 0 1 0 0 0}
      - {series: 'up{job="other", instance="b"}', values: 0 0 0 0 0 0}
      - {series: 'gateway_audit_writable{instance="a"}', values: 1 1 0 0 1 1}
      - {series: 'gateway_audit_displaced{instance="a"}', values: 0 0 0 0 0 0}
      - {series: 'gateway_audit_unrecorded_requests_total{instance="a"}', values: 0 0 0 4+0x20}
      - {series: 'gateway_audit_disk_free_bytes{instance="a"}', values: 2e9 5e8+0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: GatewayDown}
      - eval_time: 5m
        alertname: GatewayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: gateway, instance: a}
            exp_annotations: {summary: The gateway a cannot be scraped}
      - eval_time: 3m
        alertname: GatewayLogUnwritable
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: The gateway a cannot write its audit log}
      - {eval_time: 4m, alertname: GatewayLogUnwritable}
      - eval_time: 3m
        alertname: GatewayUnrecordedRequests
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Requests got no row in the audit log}
      - {eval_time: 20m, alertname: GatewayUnrecordedRequests}
      - {eval_time: 3m, alertname: GatewayDiskLow}
      - eval_time: 7m
        alertname: GatewayDiskLow
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The audit log of a has less than 1 GB left}

  # Two gateways that see the same give one alert.
  - interval: 1m
    input_series:
      - {series: 'gateway_upstream_state{instance="a", upstream="gpu", state="down"}', values: 0 1+0x5 0+0x5}
      - {series: 'gateway_upstream_state{instance="b", upstream="gpu", state="down"}', values: 0 1+0x5 0+0x5}
      - {series: 'gateway_upstream_state{instance="a", upstream="blip", state="down"}', values: 0 0 0 1 0+0x8}
      - {series: 'gateway_upstream_state{instance="a", upstream="well", state="up"}', values: 1+0x12}
      - {series: 'gateway_upstream_waiting_requests{instance="a", upstream="gpu"}', values: 3+0x20}
      - {series: 'gateway_upstream_waiting_requests{instance="b", upstream="gpu"}', values: 1+0x20}
      - {series: 'gateway_requests_total{outcome="ok"}', values: 0+100x30}
      - {series: 'gateway_requests_total{outcome="rejected"}', values: 0+50x30}
      - {series: 'gateway_requests_total{outcome="failed"}', values: 0+1x10 50+50x20}
    alert_rule_test:
      - eval_time: 5m
        alertname: GatewayUpstreamDown
        exp_alerts:
          - exp_labels: {severity: critical, upstream: gpu}
            exp_annotations: {summary: The upstream gpu is down}
      - {eval_time: 10m, alertname: GatewayUpstreamDown}
      - {eval_time: 10m, alertname: GatewayQueueStuck}
      - eval_time: 16m
        alertname: GatewayQueueStuck
        exp_alerts:
          - exp_labels: {severity: info, upstream: gpu}
            exp_annotations: {summary: Requests have been waiting for gpu for 15 minutes}
      - {eval_time: 10m, alertname: GatewayRequestsFailing}
      - eval_time: 20m
        alertname: GatewayRequestsFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: More than 5% of requests are failing}

  # The series appears at 1, and rises again later.
  - interval: 1m
    input_series:
      - series: 'gateway_budget_thresholds_total{owner="key", name="app", scope="all", period="week", percent="80"}'
        values: _ _ 1+0x37 2+0x5
    alert_rule_test:
      - eval_time: 3m
        alertname: GatewayBudgetReached
        exp_alerts: &reached
          - exp_labels: {severity: warning, owner: key, name: app, scope: all, period: week, percent: "80"}
            exp_annotations: {summary: The key app has reached 80% of a budget}
      - {eval_time: 30m, alertname: GatewayBudgetReached}
      - {eval_time: 42m, alertname: GatewayBudgetReached, exp_alerts: *reached}
