"""Pictures in and out: files, videos, live sources and drawings."""
