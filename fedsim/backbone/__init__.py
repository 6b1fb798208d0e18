"""The frozen network: its trunk, its top, and the cases that have passed through the trunk."""
