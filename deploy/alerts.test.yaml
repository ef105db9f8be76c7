# Each alert is quiet at first, and fires later.
rule_files: [alerts.yaml]
tests:
  - name: FinisDeletionStuck
    interval: 1m
    input_series:
      - series: 'finis_terminating_oldest_seconds{job="a",controller="c",finalizer="f"}'
        values: 0+60x30
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisDeletionStuck",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisDeletionStuck",alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
  - name: FinisPossibleLeak
    interval: 1m
    input_series:
      - series: 'finis_possible_leaks_total{job="a",controller="c",finalizer="f"}'
        values: 0x10 1x20
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisPossibleLeak",alertstate="firing"})'
        eval_time: 5m
      - expr: 'count(ALERTS{alertname="FinisPossibleLeak",alertstate="firing"})'
        eval_time: 15m
        exp_samples: [{value: 1}]
  - name: FinisOrphans
    interval: 1m
    input_series:
      - series: 'finis_orphans{job="a",controller="c"}'
        values: 0x5 2x10 0x10
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisOrphans",alertstate="firing"})'
        eval_time: 5m
      - expr: 'count(ALERTS{alertname="FinisOrphans",alertstate="firing"})'
        eval_time: 15m
        exp_samples: [{value: 1}]
      - expr: 'count(ALERTS{alertname="FinisOrphans",alertstate="firing"})'
        eval_time: 20m
  - name: FinisPassesFailing
    interval: 1m
    input_series:
      - series: 'controller_runtime_reconcile_errors_total{job="a",controller="c"}'
        values: 0+5x30
      - series: 'controller_runtime_reconcile_total{job="a",controller="c"}'
        values: 0+10x30
      - series: 'finis_cached_objects{job="a"}'
        values: 1x30
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisPassesFailing",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisPassesFailing",alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
  - name: FinisWorkersBusy
    interval: 1m
    input_series:
      - series: 'controller_runtime_active_workers{job="a",controller="c"}'
        values: 1x5 16x25
      - series: 'controller_runtime_max_concurrent_reconciles{job="a",controller="c"}'
        values: 16x30
      - series: 'finis_cached_objects{job="a"}'
        values: 1x30
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisWorkersBusy",alertstate="firing"})'
        eval_time: 18m
      - expr: 'count(ALERTS{alertname="FinisWorkersBusy",alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
  - name: FinisWatchDown
    interval: 1m
    input_series:
      - series: 'finis_watch_up{job="a",kind="Bucket"}'
        values: 1x10 0x20
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisWatchDown",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisWatchDown",alertstate="firing"})'
        eval_time: 20m
        exp_samples: [{value: 1}]
  - name: FinisEventLoopBlocked
    interval: 1m
    input_series:
      - series: 'finis_event_loop_blocked_total{job="a",controller="c"}'
        values: 0x10 1x20
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisEventLoopBlocked",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisEventLoopBlocked",alertstate="firing"})'
        eval_time: 15m
        exp_samples: [{value: 1}]
  - name: FinisNoLeader
    interval: 1m
    input_series:
      - series: 'leader_election_master_status{job="a",instance="1",name="l"}'
        values: 1x10 0x20
      - series: 'leader_election_master_status{job="a",instance="2",name="l"}'
        values: 0x30
      - series: 'finis_cached_objects{job="a"}'
        values: 1x30
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisNoLeader",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisNoLeader",alertstate="firing"})'
        eval_time: 15m
        exp_samples: [{value: 1}]
  - name: FinisControllerDown
    interval: 1m
    input_series:
      - series: 'finis_cached_objects{job="a"}'
        values: 1x10 stale
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisControllerDown",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisControllerDown",alertstate="firing"})'
        eval_time: 20m
        exp_samples: [{value: 1}]
  - name: FinisObjectsStuck
    interval: 1m
    input_series:
      - series: 'finis_stuck_oldest_seconds{cause="finalizer",namespace="n"}'
        values: 0+60x30
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisObjectsStuck",alertstate="firing"})'
        eval_time: 10m
      - expr: 'count(ALERTS{alertname="FinisObjectsStuck",alertstate="firing"})'
        eval_time: 25m
        exp_samples: [{value: 1}]
  - name: FinisDeletionWouldFail
    interval: 1m
    input_series:
      - series: 'finis_audit_findings{check="admission",severity="error"}'
        values: 0x10 1x30
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisDeletionWouldFail",alertstate="firing"})'
        eval_time: 20m
      - expr: 'count(ALERTS{alertname="FinisDeletionWouldFail",alertstate="firing"})'
        eval_time: 30m
        exp_samples: [{value: 1}]
  - name: FinisDeletionAtRisk
    interval: 1m
    input_series:
      - series: 'finis_audit_findings{check="finalizer",namespace="n",severity="warning"}'
        values: 1x90
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisDeletionAtRisk",alertstate="firing"})'
        eval_time: 30m
      - expr: 'count(ALERTS{alertname="FinisDeletionAtRisk",alertstate="firing"})'
        eval_time: 70m
        exp_samples: [{value: 1}]
  - name: FinisAuditIncomplete
    interval: 1m
    input_series:
      - series: 'finis_audit_unseen{job="a"}'
        values: 2x90
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisAuditIncomplete",alertstate="firing"})'
        eval_time: 30m
      - expr: 'count(ALERTS{alertname="FinisAuditIncomplete",alertstate="firing"})'
        eval_time: 70m
        exp_samples: [{value: 1}]
  - name: FinisAuditStopped
    interval: 1m
    input_series:
      - series: 'finis_audit_last_success_timestamp_seconds{job="a"}'
        values: 0+60x10 stale
    promql_expr_test:
      - expr: 'count(ALERTS{alertname="FinisAuditStopped",alertstate="firing"})'
        eval_time: 30m
      - expr: 'count(ALERTS{alertname="FinisAuditStopped",alertstate="firing"})'
        eval_time: 45m
        exp_samples: [{value: 1}]
