"""The device mesh, the differentiable all-to-all, gradient sync and clipping."""
