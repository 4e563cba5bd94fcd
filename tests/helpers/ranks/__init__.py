"""Programs that run on several ranks, and the means to start them."""
