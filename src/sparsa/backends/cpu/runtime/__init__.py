"""What compiled code runs on: linking, the call entry, threads, memory and the disk cache."""
