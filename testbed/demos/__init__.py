"""The Python behind scripts/demo, scripts/demo-resume and scripts/cluster, and behind the dashboard's picture."""
