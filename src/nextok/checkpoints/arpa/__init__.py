"""ARPA, the text format that n-gram toolkits share."""
