"""The primitives, one family a file, each with the function that builds its nodes. `ir` gathers their names."""
