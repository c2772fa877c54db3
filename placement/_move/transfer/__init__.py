"""Phase 4: copies tensors."""
