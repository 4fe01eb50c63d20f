"""One reader a label format. Each finds its files and yields unchecked entries."""
