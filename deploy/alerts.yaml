# Prometheus alert rules for controllers built on finis, and for `finis audit --watch`. With the
# Prometheus Operator, this file is the `spec` of a PrometheusRule.
# `promtool test rules deploy/alerts.test.yaml` tests it.
#
# Go controllers report under some of these names too, so those rules keep to the targets that
# also report finis_cached_objects.
groups:
  - name: finis
    rules:
      - alert: FinisDeletionStuck
        expr: max by (job, controller, finalizer) (finis_terminating_oldest_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A deleted object has waited {{ $value | humanizeDuration }} for {{ $labels.finalizer }}."
          description: "`finis stuck -A` says which object, and why."

      - alert: FinisPossibleLeak
        # The second half is for a process that saw one before its first scrape.
        expr: |
          sum by (job, controller, finalizer) (
            increase(finis_possible_leaks_total[1h]) > 0
            or (finis_possible_leaks_total > 0 unless finis_possible_leaks_total offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: "An object vanished before the cleanup for {{ $labels.finalizer }} ran."
          description: "`finis orphans FILE.py` lists it; so does the controller's log, as \"possible leak\"."

      - alert: FinisOrphans
        expr: sum by (job, controller) (finis_orphans) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} objects of {{ $labels.controller }} went without their cleanup."
          description: "`finis orphans FILE.py` lists them, and cleans them up or forgets them."

      - alert: FinisPassesFailing
        expr: |
          sum by (job, controller) (rate(controller_runtime_reconcile_errors_total[10m]))
            / sum by (job, controller) (rate(controller_runtime_reconcile_total[10m])) > 0.25
          and on (job) finis_cached_objects
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of the passes of {{ $labels.controller }} fail."
          description: "Its log names each object and its error."

      - alert: FinisWorkersBusy
        expr: |
          controller_runtime_active_workers >= controller_runtime_max_concurrent_reconciles
          and on (job, instance) finis_cached_objects
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Every worker of {{ $labels.controller }} is busy, so other objects wait."
          description: "Look for handlers that hang; otherwise raise --workers, or shard."

      - alert: FinisWatchDown
        expr: finis_watch_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} cannot be watched, so changes to it go unseen."
          description: "The log says why: mostly a missing CRD or RBAC rule."

      - alert: FinisEventLoopBlocked
        expr: increase(finis_event_loop_blocked_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A handler of {{ $labels.controller }} blocks the event loop."
          description: "The log shows the line. Blocking for ten seconds loses the Lease."

      - alert: FinisNoLeader
        expr: |
          max by (job, name) (leader_election_master_status) == 0
          and on (job) finis_cached_objects
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica holds the Lease {{ $labels.name }}, so no deletion finishes."
          description: "The log's last \"standing by\" line says why."

      - alert: FinisControllerDown
        expr: |
          group by (job) (max_over_time(finis_cached_objects[1d]))
          unless group by (job) (finis_cached_objects)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.job }} reports, so no deletion finishes."
          description: "If it was uninstalled without `finis retire`, its finalizers are still on."

  - name: finis-audit
    rules:
      - alert: FinisObjectsStuck
        # A Pod may be given hours to shut down.
        expr: max by (cause, namespace) (finis_stuck_oldest_seconds{cause!="grace-period"}) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A deletion has been stuck for {{ $value | humanizeDuration }} ({{ $labels.cause }})."
          description: "`finis stuck` says which objects, and how to fix it."

      - alert: FinisDeletionWouldFail
        expr: max by (check, namespace) (finis_audit_findings{severity="error", check!="stuck"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Deleting something would hang or leak today ({{ $labels.check }})."
          description: "`finis audit` names the objects and the remedies."

      - alert: FinisDeletionAtRisk
        expr: max by (check, namespace) (finis_audit_findings{severity="warning"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Deleting something may hang or leak ({{ $labels.check }})."
          description: "`finis audit` says what it looked at. The state may be meant."

      - alert: FinisAuditIncomplete
        expr: finis_audit_unseen > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The audit cannot look at {{ $value }} kinds."
          description: "Its log names them, and says why."

      - alert: FinisAuditStopped
        # Raise the limit if --every is longer than a few minutes.
        expr: |
          time() - max by (job) (max_over_time(finis_audit_last_success_timestamp_seconds[1d])) > 1800
        labels: {severity: warning}
        annotations:
          summary: "No audit has ended for {{ $value | humanizeDuration }}, so stuck deletions raise no alert."
          description: "See whether its Pod runs, and what its log says."
