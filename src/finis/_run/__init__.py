"""One process: loading, serving, signals, logs, probes and metrics."""
