"""From a scan to the tensors that a method sees."""
