# Example alert rules for Prometheus. List this file under rule_files, and scrape /metrics on each replica
# in a job named "loopstop". The thresholds are starting points. docs/monitoring.md describes the metrics.
groups:
  - name: loopstop
    rules:
      - alert: LoopstopDown
        expr: up{job="loopstop"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its agents cannot reach their provider."

      - alert: LoopstopStoreDown
        expr: loopstop_degraded{part="store"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store. Keys with a day or month budget get 503."

      - alert: LoopstopWithoutEmbeddings
        expr: loopstop_degraded{part="embedder"} == 1
        for: 15m # the first start downloads the model
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no embedding model. Its stops are queued for review."

      - alert: LoopstopOpinionsFailing
        expr: loopstop_degraded{part="opinions"} == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gets no second opinions, so loops end late. Its log has the cause."

      - alert: LoopstopGuardErrors
        expr: increase(loopstop_failures_total{cause="guard_error"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The guard failed on {{ $labels.instance }}, and requests were relayed unjudged."

      - alert: LoopstopManyStops
        expr: sum by (reason) (increase(loopstop_stops_total{enforced="true"}[30m])) > 10
        labels: { severity: warning }
        annotations:
          summary: "Over 10 runs were stopped for {{ $labels.reason }} in 30 minutes."

      - alert: LoopstopNeedsAttention
        expr: sum by (kind) (increase(loopstop_alerts_total{kind=~"key_budget|plan_window|breaker|stalled"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A {{ $labels.kind }} alert was raised. The log names the key, tool or run."

      - alert: LoopstopSpendingFast
        expr: sum(increase(loopstop_dollars_total[1h])) > 100
        labels: { severity: warning }
        annotations:
          summary: "Over $100 was spent in the last hour."

      - alert: LoopstopUpstreamFailing
        expr: >
          sum(rate(loopstop_failures_total{cause=~"upstream_.*"}[5m]))
          / sum(rate(loopstop_decisions_total[5m])) > 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of requests fail at the provider."

      - alert: LoopstopSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(loopstop_added_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in twenty waits over 100 ms in the proxy."

      - alert: LoopstopWebhookFailing
        expr: sum(increase(loopstop_webhook_deliveries_total{outcome!="delivered"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Alerts are not reaching the webhook."
