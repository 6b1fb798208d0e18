"""What the programs around the science share: keys, processes and the console."""
