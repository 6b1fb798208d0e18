"""What the programs around the science share: keys, processes, the wire and the console."""
