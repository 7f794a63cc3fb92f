"""`verify --url`: compares the log-probabilities of a running server with the reference's."""
