"""What the demo, the benchmark, pruning and the command line over them share."""
