"""Stand-ins for the layer below ours. Each names the source that it was written from."""
