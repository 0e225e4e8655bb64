"""Where a layer's experts run: in this process's pools, on the device of its input, or on other ranks."""
