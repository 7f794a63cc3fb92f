"""Plants one fault at a time in a copy of the source, to see that the suite catches it."""
