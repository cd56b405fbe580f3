"""`run`: a user's own kernel."""
