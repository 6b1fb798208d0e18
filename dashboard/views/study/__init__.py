"""What a journal asks of a study: who was in it, results by patient, and the worth of risks."""
