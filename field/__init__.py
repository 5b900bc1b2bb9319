"""funcgrad on released libraries, unmodified."""
