"""What users pass in: arguments, batches and losses."""
