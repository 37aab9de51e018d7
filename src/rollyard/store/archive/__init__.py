"""Complete groups move from Redis to Parquet files, called segments, and read the same from there."""
