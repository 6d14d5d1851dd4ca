"""What a run stores: its folder, checkpoints, metrics, lock and forks."""
