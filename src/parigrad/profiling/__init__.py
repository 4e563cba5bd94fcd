"""`pg.profile`: where the time of a program goes, kernel by kernel."""
