"""What only a batch's owner may read or write."""
