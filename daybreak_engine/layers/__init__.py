"""Building blocks that families share. They compute only through the operators of a backend."""
