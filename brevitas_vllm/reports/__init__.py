"""What a run of the suite found: its record, the pages made of it, and comparing two."""
