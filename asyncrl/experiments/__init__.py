"""Work on many runs: sweeps, reports and speed benchmarks."""
