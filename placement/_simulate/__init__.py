"""`placement simulate`: its command and its report."""
