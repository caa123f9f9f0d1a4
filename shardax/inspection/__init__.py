"""Looking at the values of checkpoints and live trees: statistics, differences, and runs through time."""
