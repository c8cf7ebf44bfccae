"""What a plan costs in memory and time."""
