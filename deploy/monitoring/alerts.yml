# Prometheus rules. The two limits on latency suit a chat; set them to what your users can bear.
groups:
  - name: tokenmill
    rules:
      - alert: TokenmillSlowFirstToken
        expr: >
          histogram_quantile(0.95,
            sum by (job, le) (rate(tokenmill_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One request in twenty waits over 5 s for its first token. Add replicas.
      - alert: TokenmillSlowTokens
        expr: >
          histogram_quantile(0.95,
            sum by (job, le) (rate(tokenmill_inter_token_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: One token in twenty takes over 250 ms. Add replicas, or lower MAX_BATCH_SIZE.
      - alert: TokenmillQueueNeverEmpties
        expr: tokenmill_queue_length > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests have been waiting for 10 minutes without a break. Add replicas.
      - alert: TokenmillKVPoolFull
        expr: avg_over_time(tokenmill_kv_cells_used[5m]) / tokenmill_kv_cells > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Running jobs hold over 90% of the KV pool. Add memory or replicas.
      - alert: TokenmillFailingRequests
        expr: >
          sum by (job) (rate(
            tokenmill_failures_total{kind=~"overloaded|timeout|unavailable|generation|internal"}[5m]))
          / sum by (job) (rate(tokenmill_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of requests fail through no fault of their own. See the failures' kind.
