"""Questions about one product: compare, explain, tolerance, diagnose and bounds."""
