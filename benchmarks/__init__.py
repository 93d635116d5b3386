"""Speed, size and memory, each as ratios within one run. Run one as `python -m benchmarks.NAME`."""
