"""What the trainer asks of a model, and our decoder."""
