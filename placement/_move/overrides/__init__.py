"""Phase 3: runs the `to` and `_apply` methods that users wrote, and sees what they do."""
