"""Explains a failed verdict by observing the routes and intervening in them."""
