"""Process groups, the differentiable all-to-all, gradient sync and clipping."""
