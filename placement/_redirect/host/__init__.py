"""All that is special about the CPU as the device."""
