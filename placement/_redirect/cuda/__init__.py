"""Stand-ins for torch's CUDA interface, with a file for each part of it."""
