"""Result data and its rendering."""
