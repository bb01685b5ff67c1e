"""Other libraries' formats, and Gymnasium's spaces."""
