"""Reads saved gradients without running a file's code or trusting the sizes it declares."""
