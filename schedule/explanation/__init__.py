"""What `Schedule.explain` says: the notes that rules leave, and the limits of each nest."""
