"""What tuning found, and a model of what it would find."""
