"""What makes a CPU fast: C kernels for fp32, and lanes of threads. Each kernel has a twin in PyTorch operators."""
