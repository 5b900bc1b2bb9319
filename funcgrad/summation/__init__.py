"""Careful sums: of a tensor's rows, of a stream, and across processes."""
