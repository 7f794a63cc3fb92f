"""What an engine was asked, and what its ranks recorded."""
