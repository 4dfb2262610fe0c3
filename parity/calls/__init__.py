"""What one call of an op means, wherever it came from: its truth, its record, and the evidence of many records."""
