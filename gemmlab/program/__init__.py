"""What is asked (a Problem), what a device runs for it (a Program), and the one executor."""
