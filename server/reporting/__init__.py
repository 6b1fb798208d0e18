"""What is read from a stored run: its report, its export and its model card."""
