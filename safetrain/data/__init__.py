"""Files become Arrow rows that remember where they came from."""
