"""Table files in and out: CSV, Parquet, JSON Lines, Arrow and Excel."""
