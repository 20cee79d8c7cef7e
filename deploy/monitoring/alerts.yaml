# For a scrape job named prefill-pool, which sends the API key as its bearer token.
groups:
  - name: prefill-pool
    rules:
      - alert: PrefillPoolDown
        expr: up{job="prefill-pool"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The server gives no metrics. Its log says why it stopped."}
      - alert: PrefillPoolStalled
        expr: >
          min_over_time(prefill_pool_requests_running[15m]) + min_over_time(prefill_pool_requests_queued[15m]) > 0
          and sum without (outcome) (increase(prefill_pool_requests_total[15m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Requests wait, and none ends. The notices in /stats say what the workers lack."}
      - alert: PrefillPoolRequestsFail
        expr: >
          rate(prefill_pool_requests_total{outcome="failed"}[5m])
          / ignoring (outcome) sum without (outcome) (rate(prefill_pool_requests_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over a tenth of the requests fail. The server's page gives a batch's reasons."}
      - alert: PrefillPoolRedisDown
        expr: prefill_pool_redis_in_use - prefill_pool_redis_up == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Redis does not answer, so workers share nothing and encode pictures again."}
