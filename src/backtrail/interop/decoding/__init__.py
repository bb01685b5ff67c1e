"""What the readers of other libraries' formats share. Nothing here runs code from a file."""
