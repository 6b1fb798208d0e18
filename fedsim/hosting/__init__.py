"""What the programs around the science share: keys, processes, addresses and the console."""
