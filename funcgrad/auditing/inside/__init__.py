"""What runs inside the audited script's processes."""
