"""What `minite doctor` reports: the machine, short self-checks, and a run's plan."""
