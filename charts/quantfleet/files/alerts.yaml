groups:
  - name: quantfleet
    rules:
      - alert: QuantFleetNoLeader
        expr: absent(quantfleet_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator is reconciling. Models keep serving, but nothing is built or rolled back.
      - alert: QuantFleetOperatorBlind
        expr: quantfleet_operator_sees_cluster == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot watch the cluster."
      - alert: QuantFleetNamespaceLeftOut
        expr: max(quantfleet_operator_namespaces_left_out) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The operator may not read a namespace in watchNamespaces. Its log names it.
      - alert: QuantFleetReconcileErrors
        expr: sum(increase(quantfleet_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Reconciles keep failing. The operator's log names the resource.
      - alert: QuantFleetOperatorBehind
        expr: max(quantfleet_operator_queue_depth) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator is not keeping up with changes.
      - alert: QuantFleetBuildsQueued
        expr: max(quantfleet_operator_builds_queued) > 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Builds have been queuing for two hours. Consider raising jobs.maxConcurrent.
      - alert: QuantFleetModelFailed
        expr: max by (namespace, model, reason) (quantfleet_model_status{phase="Failed"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} needs a person: {{ $labels.reason }}."
      - alert: QuantFleetModelUnavailable
        # A model's first pods may take long to start, so only one that has served counts.
        expr: >-
          max by (namespace, model) (quantfleet_model_ready_replicas) == 0
          and max by (namespace, model) (max_over_time(quantfleet_model_ready_replicas[1d])) > 0
          and on (namespace, model)
          (quantfleet_model_replicas > 0 or quantfleet_model_status{reason=~"NoEligibleNode|PodsRefused"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} should be serving, and no pod takes traffic."
  - name: quantfleet-drift
    rules:
      - record: quantfleet:observed:increase30m
        expr: sum by (namespace, model, revision, of, signal, bin) (increase(quantfleet_observed_total[30m]))
      - record: quantfleet:expected:rows
        expr: max by (namespace, model, revision, of, signal, bin) (quantfleet_expected_rows)
      # The share of the requests that would have to change bin to look like the build's rows. From it goes
      # what chance gives on average, at most, to either sample: half the root of its bins over its size.
      - record: quantfleet:drift:ratio
        expr: >-
          (
            sum without (bin) (abs(
              quantfleet:observed:increase30m
                / ignoring (bin) group_left () (sum without (bin) (quantfleet:observed:increase30m) >= 50)
              - quantfleet:expected:rows
                / ignoring (bin) group_left () sum without (bin) (quantfleet:expected:rows)
            ))
            - sqrt(count without (bin) (quantfleet:expected:rows) / sum without (bin) (quantfleet:observed:increase30m))
            - sqrt(count without (bin) (quantfleet:expected:rows) / sum without (bin) (quantfleet:expected:rows))
          ) / 2
      - alert: QuantFleetInputDrift
        expr: max by (namespace, model, signal) (quantfleet:drift:ratio{of="inputs"}) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The inputs of {{ $labels.namespace }}/{{ $labels.model }} are unlike its calibration data in
            {{ $labels.signal }}, so its gate says little about them. Check the callers, or build it on new data.
      - alert: QuantFleetAnswerDrift
        expr: max by (namespace, model, signal) (quantfleet:drift:ratio{of="answers"}) > 0.25
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            The answers of {{ $labels.namespace }}/{{ $labels.model }} are unlike those at its gate in
            {{ $labels.signal }}. Either the model is wrong, or the gate's data is not like its traffic.
