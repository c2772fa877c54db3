"""The rules of phase 2. They read a graph, and touch neither the objects in it nor a device."""
